"""What a describer says about an object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from closure_probe.paths import Path


@dataclass(frozen=True, slots=True)
class Share:
    """A part of an object that is no separate object in its pickle, such as a frame's column."""

    path: Path
    """Relative to the object."""
    type_name: str
    kind: str
    summary: str
    weight: int
    """About how many of the object's bytes are this part's."""


@dataclass(frozen=True, slots=True)
class Cells:
    """The contents of a flat object array. A report names only a sample of them."""

    values: Any
    path: Callable[[int], Path]
    """Gives the path from the holder to the cell at a position."""


@dataclass(frozen=True, slots=True)
class Description:
    kind: str
    """One word, such as "tensor"."""
    summary: str = ""
    """A few words. They go into reports, so leave data values out."""
    members: Mapping[str, object] | Mapping[Path, object] | None = None
    """The objects it holds, by what follows its path: ``{".weight": obj.weight}``.

    A key that starts with neither a dot nor a bracket is a whole path. None lists the object's
    attributes and items, and an empty mapping makes it a leaf.
    """
    shares: Iterable[Share] | None = None
    """The parts among which to divide the object's own bytes, heaviest first."""
    borrows: bool = False
    """Whether what it holds should be listed under any other holder first."""
    type_name: str | None = None
    """What to show in place of the name of its class."""
    cells: Sequence[Cells] = ()
    """Members that are too many to list beforehand."""


Describer = Callable[[Any], Description]
