"""The frozen data of a memory trace. Nothing here refers to a live object."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from closure_probe.tree import Finding


@dataclass(frozen=True, slots=True)
class Line:
    """A line of the user's code, and the memory that it is responsible for."""

    filename: str
    lineno: int
    bytes: int
    backward_bytes: int = 0
    """The part of `bytes` that was allocated in this line's backward pass."""
    source: str = ""


@dataclass(frozen=True, slots=True)
class ModuleUse:
    name: str
    """The outermost module's class, then attributes: `ResNet.layer4[0].conv1`."""
    bytes: int
    """What it allocated itself, not counting its submodules."""


@dataclass(frozen=True, slots=True)
class DeviceUse:
    device: str
    peak_bytes: int = 0
    """Above the start of the trace."""
    lines: tuple[Line, ...] = ()
    """What was live at the peak, or when memory ran out. Largest first, as are `modules`."""
    modules: tuple[ModuleUse, ...] = ()
    timeline: tuple[tuple[float, int], ...] = ()
    """Seconds and bytes, thinned out in a way that keeps the peak."""
    baseline_bytes: int | None = None
    """What torch held there at the start, where its allocator tells."""
    unused_bytes: int | None = None
    """Where a GPU ran out, what its allocator had reserved and not handed out."""


def _set_state(use: DeviceUse, values: list[object]) -> None:
    """An earlier release's pickle has fewer values, and the other fields take their defaults."""
    for position, field in enumerate(dataclasses.fields(use)):
        value = values[position] if position < len(values) else field.default
        object.__setattr__(use, field.name, value)


DeviceUse.__setstate__ = _set_state  # type: ignore[attr-defined]


@dataclass(frozen=True, slots=True)
class Usage:
    devices: tuple[DeviceUse, ...]
    """The main one first: where memory ran out, or else the GPU with the highest peak."""
    findings: tuple[Finding, ...] = ()
    failure: Line | None = None
    """Where memory ran out. Its `bytes` are what was asked for, or 0 if that is not known."""
    gaps: tuple[str, ...] = ()
    """Why part of the block went unseen."""
