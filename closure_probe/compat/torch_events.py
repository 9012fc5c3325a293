"""What torch's profiler reports, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Operator(NamedTuple):
    """An operator that Python called, or one node of a backward pass."""

    name: str
    time_ns: int
    sequence: int | None
    """For a backward node, the number it got in forward, or -1 if it has none."""
    thread: int | None = None
    """The thread that gave that number, if it is not the recording's own."""


@dataclass(slots=True, eq=False)
class MemoryRecord:
    time_ns: int
    device: str
    address: int | None
    """None if the allocation failed."""
    size: int
    """Negative for a free."""
    total: int
    operator: Operator | None
    operators: tuple[str, ...]
    """The names of all operators around it, from the outside in."""
    reserved: int = 0
    """For one that failed on a GPU, what the allocator had taken from the device."""
    form: Form | None = None
    """Its shape and dtype, which may become known only in a later segment."""
    copies_repeats: bool = False
    """Whether it is a copy of a view that shows the same elements several times."""
    is_broadcast: bool = False
    """Whether an elementwise operator made it from arguments that are all far smaller."""
    is_collected: bool = False
    """For a free, whether Python's garbage collector did it, so that only a cycle held it."""
