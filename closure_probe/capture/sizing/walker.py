"""Build the graph by going where the C pickler goes, adding up opcodes instead of writing them.

The walk keeps its own stack, so no nesting can crash it, and it goes on past what cannot be
pickled. It enters only what sampling has opened. The rest of each container becomes a `Remainder`,
which weighs nothing until `unsampled` has weighed it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.sizing.graph import Graph, Remainder
from closure_probe.capture.sizing.layout import ATOM_SIZES, LEAF_SIZES, Layout
from closure_probe.capture.sizing.sampling import Sample

MAX_DEPTH = 5000
"""The deepest nesting that is followed, whatever the recursion limit."""

_SHORT_SLOTS = 256  # a reference to one of the first memo slots takes 2 bytes, to any other 5


def walk(root: object, sample: Sample) -> Graph:
    """The graph of what `sample` has opened. Its sizes omit remainders and pickle's framing."""
    walker = _Walker(sample)
    if type(root) in ATOM_SIZES or (type(root) is tuple and not root):
        walker.graph.add(root, 0)
    else:
        walker.run(root)
    return walker.graph


class _Walker:
    def __init__(self, sample: Sample) -> None:
        self.graph = Graph()
        self._layout_of = sample.layout_of
        self._free_slots = _SHORT_SLOTS
        self._unopened: dict[int, list[Any]] = collections.defaultdict(list)

    def run(self, root: object) -> None:
        graph = self.graph
        sizes, vertices, short_slots = graph.sizes, graph.vertices, graph.short_slots
        stack: list[tuple[int, Iterator[Any]]] = [(0, iter([root]))]
        while stack:
            holder, held = stack[-1]
            for obj in held:
                cls = type(obj)
                if cls in ATOM_SIZES:
                    sizes[holder] += ATOM_SIZES[cls](obj)
                elif (vertex := vertices.get(id(obj))) is not None:
                    sizes[holder] += 2 if vertex in short_slots else 5
                    graph.other_holders[vertex].append(holder)
                elif cls in LEAF_SIZES:
                    self._memoize(graph.add(obj, holder), LEAF_SIZES[cls](obj))
                elif cls is tuple and not obj:
                    sizes[holder] += 1
                elif (layout := self._layout_of(obj)) is None:
                    self._unopened[holder].append(obj)
                else:
                    vertex = graph.add(obj, holder)
                    if len(stack) > MAX_DEPTH:
                        graph.too_deep = vertex
                        return
                    stack.append((vertex, self._enter(vertex, layout)))
                    break
            else:
                stack.pop()

    def _enter(self, vertex: int, layout: Layout) -> Iterator[Any]:
        """Charge a vertex for its own opcodes, and yield what it holds."""
        graph = self.graph
        if layout.reduction is not None:
            graph.reductions[id(layout.obj)] = layout.reduction
        if layout.module is not None:
            graph.imported[vertex] = layout.module
        if layout.failure is not None:
            graph.failures[vertex] = layout.failure
        yield from layout.before
        self._memoize(vertex, layout.size)
        yield from layout.later_parts()

        if len(layout.rows) == 1:
            graph.long_rows[id(layout.obj)] = layout.rows[0]
        loose = self._unopened.pop(vertex, ())
        if layout.rows or loose:
            if loose or len(graph.sizes) > vertex + 1:
                self._free_slots = 0  # the unsampled items use up the short memo slots
            graph.remainders += (
                graph.add(Remainder(layout.rows, loose), vertex),
                graph.add(Remainder(), vertex),
            )

    def _memoize(self, vertex: int, size: int) -> None:
        self.graph.sizes[vertex] += size + 1
        if self._free_slots:
            self._free_slots -= 1
            self.graph.short_slots.add(vertex)
