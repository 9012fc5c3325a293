"""The frozen data of a memory trace. Nothing here refers to a live object."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from closure_probe.tree import Finding


class Role(str, enum.Enum):
    """What memory is for. The classes below are stored, and so have only each role's text."""

    WEIGHTS = "weights"
    """A module's parameters and buffers."""
    GRADIENTS = "gradients"
    """What a backward pass has made and left."""
    OPTIMIZER = "optimizer"
    """What an optimizer keeps from one step to the next."""
    INPUTS = "inputs"
    """What was made outside any model, and then passed to one."""
    ACTIVATIONS = "activations"
    """What a forward pass has made, and what outlives its statement or module."""
    TEMPORARIES = "temporaries"
    """What is freed by the statement, module or pass that made it."""
    OTHER = "other"


ROLES = tuple(role.value for role in Role)


@dataclass(frozen=True, slots=True)
class Line:
    """A line of the user's code, and the memory that it is responsible for."""

    filename: str
    lineno: int
    bytes: int
    backward_bytes: int = 0
    """The part of `bytes` that was allocated in this line's backward pass."""
    source: str = ""
    inner: tuple[Line, ...] = ()
    """The lines of installed libraries that did the allocating for it, largest first."""


@dataclass(frozen=True, slots=True)
class TensorUse:
    """Tensors that are alike in all but their layer and their pass."""

    bytes: int
    """The size of all of them together."""
    count: int
    shape: tuple[int, ...] | None
    """None, with an empty `dtype`, for memory that no operator treated as one whole tensor."""
    dtype: str
    operator: str
    line: Line
    module: str
    """`*` stands for the index of repeated layers: `transformer.h[*].mlp`."""
    role: str
    held_by: str = ""
    """The path to them from the user's variables, if one was seen."""
    bytes_per_pass: int = 0
    """What each pass of a loop adds, where they pile up."""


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
    """The most bytes in use at once, above those at the start of the trace."""
    lines: tuple[Line, ...] = ()
    """What was live at the peak, or when memory ran out. Largest first, as are `modules`."""
    modules: tuple[ModuleUse, ...] = ()
    timeline: tuple[tuple[float, int], ...] = ()
    """Seconds and bytes, thinned out in a way that keeps the peak."""
    baseline_bytes: int | None = None
    """What torch held there at the start, where its allocator tells."""
    unused_bytes: int | None = None
    """Where a GPU ran out, what its allocator had reserved and not handed out."""
    tensors: tuple[TensorUse, ...] = ()
    parts: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The bytes of `lines`, by role."""
    timeline_by_role: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)
    """Each role's bytes at the points of `timeline`."""


@dataclass(frozen=True, slots=True)
class Usage:
    devices: tuple[DeviceUse, ...]
    """The main device first: where memory ran out, or else the GPU with the highest peak."""
    findings: tuple[Finding, ...] = ()
    failure: Line | None = None
    """Where memory ran out. Its `bytes` are what was asked for, or 0 if that is not known."""
    gaps: tuple[str, ...] = ()
    """One sentence for each reason why part of the traced code was not recorded."""
    notes: tuple[str, ...] = ()
    """Other sentences for the reader, as on memory from before the trace."""
