"""A graph whose sizes add up to the real pickle's length, to the byte."""

from __future__ import annotations

import collections
import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.sizing import retained, unsampled
from closure_probe.capture.sizing.counter import Omit, count
from closure_probe.capture.sizing.graph import Graph, Remainder
from closure_probe.capture.sizing.layout import ATOM_SIZES, LEAF_SIZES, Layout, retried
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.capture.sizing.sampling import ALLOWANCE, Sample
from closure_probe.compat import ray_core
from closure_probe.errors import describe_error

_MOST_ROUNDS = 4
_SAMPLED_DEPTH = 2000
_SAFE_RECURSION_LIMIT = 10_000


def weigh(
    root: object,
    omit: Omit | None = None,
    reducer: Reducer | None = None,
    *,
    is_pickled_next: bool = False,
    length: int | None = None,
) -> Graph:
    """The graph of `root`'s pickle, in which the objects that `omit` picks weigh nothing.

    Before Python 3.12, only the recursion limit keeps the C pickler from overflowing its stack. So
    if the program has raised that limit far, every object is first walked in Python, which finds
    too deep a nesting safely. `is_pickled_next` skips that: Ray is about to take the same risk.

    `length` is that of the real pickle, if it has been made already.
    """
    is_safe = sys.version_info >= (3, 12) or sys.getrecursionlimit() <= _SAFE_RECURSION_LIMIT
    reducer, graph = reducer or Reducer(), None
    with ray_core.dry_run() as refs:
        if is_safe or is_pickled_next:
            with contextlib.suppress(RecursionError):
                graph = _sampled(root, Sample(reducer, omit, _SAMPLED_DEPTH))
        graph = graph or walk(root, Sample(reducer, omit, deepest=None))
        settle(graph, length or _length(graph, reducer, omit))
    graph.refs = refs
    if graph.too_deep is not None:
        graph.failures[graph.too_deep] = (
            "it is nested more deeply than pickle can follow, which is as far as the recursion "
            f"limit allows and at most {MAX_DEPTH:,} levels"
        )
    return graph


def _sampled(root: object, sample: Sample) -> Graph:
    """The graph of the sampled objects, with the unsampled ones as remainders.

    If a remainder turns out to hide something worth naming, that is opened and the graph is
    rebuilt.
    """
    sample.open([root], ALLOWANCE)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        graph = walk(root, sample)
        outcome = unsampled.weigh_remainders(graph, sample)
        if not rounds_left or not (
            unsampled.open_suspects(outcome, sample) or unsampled.open_if_small(graph, sample)
        ):
            break
    retained.link(graph, outcome.references)
    return graph


def _length(graph: Graph, reducer: Reducer, omit: Omit | None) -> int:
    """The real pickle's length or, if pickling fails, the sum of the graph's sizes."""
    if graph.too_deep is None and not graph.failures:
        try:
            return retried(lambda: count(graph.objects[0], reducer, omit))
        except RecursionError:
            graph.too_deep = _deepest(graph)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            graph.failures[0] = describe_error(error)
    return sum(graph.sizes)


def _deepest(graph: Graph) -> int:
    depths = [0]
    for parent in graph.parents[1:]:
        depths.append(depths[parent] + 1)
    return depths.index(max(depths))


def settle(graph: Graph, total: int) -> None:
    """Adjust the graph's sizes so that they add up to `total`.

    Missing bytes, such as pickle's framing, go to the root. An excess is taken from the remainders,
    and then from the largest vertices.
    """
    sizes = graph.sizes
    excess = sum(sizes) - total
    if excess <= 0:
        sizes[0] -= excess
        return
    if in_remainders := sum(sizes[remainder] for remainder in graph.remainders):
        for remainder in graph.remainders:
            sizes[remainder] -= min(sizes[remainder] * excess // in_remainders, sizes[remainder])
    excess = sum(sizes) - total
    for vertex in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        taken = min(excess, sizes[vertex])
        sizes[vertex] -= taken
        excess -= taken


# Build the graph by going where the C pickler goes, adding up opcodes instead of writing them.
#
# The walk keeps its own stack, so no nesting can crash it, and it goes on past what cannot be
# pickled. It enters only what sampling has opened. The rest of each container becomes a
# `Remainder`, which weighs nothing until `unsampled` has weighed it.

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
