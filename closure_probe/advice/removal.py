"""What a pickle loses when several attributes of one object go together."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable

from closure_probe.capture.naming.entries import Capture, Entry


class Removal:
    def __init__(self, capture: Capture, holder: Entry) -> None:
        self._capture, self._holder = capture, holder

    def with_partners(self, entry: Entry, removable: set[int], heavy: int) -> tuple[set[int], int]:
        """The vertices in `removable` that must go with `entry`, and the bytes that this saves.

        Another attribute has to go too if it would keep a heavy part of the entry in the pickle.
        """
        capture, sizes = self._capture, self._capture.graph.sizes
        needed = self.reached([0], cut=removable)
        own = {v for v in self.reached([entry.vertex], stop=needed) if self._is_below(v, entry)}
        group = {entry.vertex}
        for other in removable - needed - group:
            if sum(sizes[v] for v in self.reached([other], stop=needed) & own) >= heavy:
                group.add(other)
        return group, capture.root.bytes - sum(sizes[v] for v in self.reached([0], cut=group))

    def _is_below(self, vertex: int, entry: Entry) -> bool:
        return entry in self._capture.owner(vertex).lineage()

    @functools.cached_property
    def _held(self) -> dict[int, list[int]]:
        graph, held = self._capture.graph, collections.defaultdict(list)
        for vertex in range(len(graph.sizes)):
            for holder in graph.holders(vertex):
                held[holder].append(vertex)
        return held

    def reached(
        self, starts: Iterable[int], cut: Collection[int] = (), stop: Collection[int] = ()
    ) -> set[int]:
        """What `starts` lead to, except through `stop` or the holder's attributes in `cut`."""
        pending = [vertex for vertex in starts if vertex not in stop]
        reached = set(pending)
        for vertex in pending:
            is_holders = self._capture.owner(vertex) is self._holder
            for held in self._held[vertex]:
                if held not in reached and held not in stop and not (is_holders and held in cut):
                    reached.add(held)
                    pending.append(held)
        return reached
