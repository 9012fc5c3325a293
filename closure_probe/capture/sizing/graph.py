"""Every object that pickle would write, with its bytes and the references between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from closure_probe.capture.sizing.layout import Row
from closure_probe.capture.sizing.reducer import Reduction


@dataclass
class Remainder:
    """The unsampled items of one container or object, which the graph has as a single vertex."""

    rows: Sequence[Row] = ()
    loose: Sequence[Any] = ()
    """The members outside `rows`, and the rows' picks, that sampling did not open."""


@dataclass
class Graph:
    """The objects of a pickle, as numbered vertices.

    Vertices are numbered in the order in which pickle reaches them, so a parent comes first.
    Numbers, booleans and None have no identity in a pickle; their bytes go to whatever holds them.
    """

    objects: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    """The holder through which pickle reaches each vertex first. The root is its own parent."""
    other_holders: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The holders that reach a vertex again, once for each reference."""
    vertices: dict[int, int] = field(default_factory=dict)
    """The vertex of each object, by the object's `id`."""
    reductions: dict[int, Reduction] = field(default_factory=dict)
    """By `id` of the object. Built-in data and what is pickled by name have none."""
    imported: dict[int, str] = field(default_factory=dict)
    """What is pickled by name, with its module."""
    failures: dict[int, str] = field(default_factory=dict)
    """What cannot be pickled, with the reason."""
    remainders: list[int] = field(default_factory=list)
    """The remainders' vertices. A live container has two: its own bytes, then its shared ones."""
    long_rows: dict[int, Row] = field(default_factory=dict)
    """By `id` of a long container, its row, if only the row's picks need be searched for names."""
    short_slots: set[int] = field(default_factory=set)
    """The vertices to which a reference takes two bytes."""
    too_deep: int | None = None
    """Where the nesting passed what pickle can follow. The graph may end there."""
    refs: list[Any] = field(default_factory=list)
    """Ray's `ObjectRef`s in the pickle, sampled or not."""

    def add(self, obj: object, parent: int) -> int:
        vertex = self.vertices[id(obj)] = len(self.sizes)
        self.objects.append(obj)
        self.parents.append(parent)
        self.sizes.append(0)
        return vertex

    def holders(self, vertex: int) -> list[int]:
        first = [self.parents[vertex]] if vertex else []
        return first + self.other_holders.get(vertex, [])

    def by_value(self, obj: object) -> bool:
        """Whether a function or class travels in the pickle, and is not imported by name."""
        reduction = self.reductions.get(id(obj))
        return reduction is not None and reduction[2] is not None  # built-in types have no state

    def of_type(self, cls: type) -> Iterator[tuple[int, Any]]:
        return ((vertex, obj) for vertex, obj in enumerate(self.objects) if type(obj) is cls)


def subtree_sums(values: list[int], parents: list[int]) -> list[int]:
    """Add each value to all of its ancestors. Parents must come before their children."""
    sums = values.copy()
    for vertex in range(len(sums) - 1, 0, -1):
        sums[parents[vertex]] += sums[vertex]
    return sums
