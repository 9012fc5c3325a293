"""The members that a report can name: those that are vertices of the graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from closure_probe.capture.objects.members import Columns, Item, View
from closure_probe.capture.sizing.graph import Graph, subtree_sums
from closure_probe.capture.sizing.reducer import NOTHING

NOTABLE_BYTES = 1024


class SampledView(View):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        weights = graph.sizes.copy()
        for vertex in graph.failures:
            weights[vertex] += NOTABLE_BYTES
        self._weights = subtree_sums(weights, graph.parents)

    def pick(self, container: object, columns: Columns) -> Iterable[Item]:
        """The container's items that are vertices. No Python code runs for the others."""
        if (long := self._graph.long_rows.get(id(container))) is not None:
            picked = ((position, *long.picks[position]) for position in sorted(long.picks))
            return (row for row in picked if len(row) == 1 + len(columns))
        copies, is_vertex = list(map(list, columns)), self._graph.vertices.__contains__
        positions = {
            position
            for column in copies
            for position in itertools.compress(itertools.count(), map(is_vertex, map(id, column)))
        }
        return [(n, *(column[n] for column in copies)) for n in sorted(positions)]

    def sees_into(self, code: Any) -> bool:
        return self._graph.by_value(code)

    def reduction_of(self, obj: object) -> tuple[Any, ...]:
        return self._graph.reductions.get(id(obj), NOTHING)

    def is_notable(self, value: object) -> bool:
        """Whether `value` is heavy or unpicklable."""
        vertex = self._graph.vertices.get(id(value))
        return vertex is not None and self._weights[vertex] >= NOTABLE_BYTES
