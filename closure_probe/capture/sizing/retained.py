"""What dropping a reference would save, given all else that refers to the same objects."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from closure_probe.capture.sizing.graph import Graph, subtree_sums

# Retained sizes: the bytes that would leave the pickle if one reference were dropped.
#
# A vertex *dominates* the objects that can be reached only through it. They go when it goes.


class Dominators:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._immediate = immediate_dominators(graph)
        self._bytes = subtree_sums(graph.sizes, self._immediate)

    def retained_bytes(self, vertex: int, references: int = 1) -> int:
        """What the pickle loses when that many references to `vertex` go."""
        for holder in self._graph.holders(vertex):
            while holder > vertex:
                holder = self._immediate[holder]
            references -= holder != vertex  # a reference from within goes when `vertex` does
            if references < 0:
                return 0
        return self._bytes[vertex]


def immediate_dominators(graph: Graph) -> list[int]:
    """The Semi-NCA algorithm, which needs the depth-first numbering that the graph has already."""
    parents = graph.parents
    semi = parents.copy()
    lowest = parents.copy()  # the least semidominator between a vertex and its `ancestors` entry
    ancestors = parents.copy()

    for vertex in sorted(graph.other_holders, reverse=True):
        for holder in graph.other_holders[vertex]:
            if holder <= vertex:
                semi[vertex] = min(semi[vertex], holder)
                continue
            chain = []
            while ancestors[holder] > vertex:
                chain.append(holder)
                holder = ancestors[holder]
            for below in reversed(chain):
                lowest[below] = min(lowest[below], lowest[holder])
                ancestors[below] = ancestors[holder]
                holder = below
            semi[vertex] = min(semi[vertex], lowest[holder])
        lowest[vertex] = semi[vertex]

    immediate = parents.copy()
    for vertex in sorted(graph.other_holders):
        while immediate[vertex] > semi[vertex]:
            immediate[vertex] = immediate[immediate[vertex]]
    return immediate


# Estimate what remainders share with the rest of the graph, as a list does with its slices.
#
# A remainder is a container's unsampled items. Its references to opened objects are known exactly.
# Whether something else holds its own items is not, since nobody has looked at them. So the
# remainder is taken to be shared in the same proportion as the container's sampled items are.

_SMALLEST_SHARE = 0.001
_ENOUGH_ITEMS = 8
_NOTABLE_BYTES = 1024
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)


def link(graph: Graph, references: Mapping[int, Sequence[int]]) -> None:
    """Add the remainders' references to `graph`, and split off each remainder's shared bytes.

    `references` has the vertices that each remainder refers to. The shared bytes move to the vertex
    that follows the remainder.
    """
    if not references:
        return
    weights = subtree_sums(graph.sizes, graph.parents)
    taken = set()
    for remainder, vertices in references.items():
        for vertex in vertices:
            # Dominators need a depth-first numbering, in which no edge leads to a later branch.
            # So such an edge starts at the common ancestor of its two ends.
            holder = vertex if vertex > remainder else remainder
            while holder > remainder:
                holder = graph.parents[holder]
            graph.other_holders[vertex].append(holder)
            if vertex > remainder:
                taken.add(vertex)
            if weights[vertex] >= _NOTABLE_BYTES:  # its path through this row is worth a search
                graph.long_rows.pop(id(graph.objects[graph.parents[remainder]]), None)

    samples = _Samples(graph, taken)
    for remainder in references:
        if graph.sizes[remainder] > weights[0] * _SMALLEST_SHARE:
            share, holder = samples.sharing_of(graph.parents[remainder])
            if shared := int(graph.sizes[remainder] * share):
                graph.sizes[remainder] -= shared
                graph.sizes[remainder + 1] = shared
                graph.other_holders[remainder + 1] = [holder]


class _Sharing(NamedTuple):
    share: float
    holder: int
    """The vertex that would have to go for the shared part to go."""


class _Samples:
    def __init__(self, graph: Graph, taken: set[int]) -> None:
        """`taken` vertices are also in an earlier remainder, which pays for items like them."""
        self._graph, self._taken = graph, taken
        self._dominators = immediate_dominators(graph)
        self._counts = subtree_sums([1] * len(graph.sizes), graph.parents)
        self._remainders = set(graph.remainders)
        self._known: dict[int, _Sharing | None] = {}

    def sharing_of(self, container: int) -> _Sharing:
        """How much of a container is also held from outside it.

        The container's own sample tells, or else the sample of the container that holds it.
        """
        for vertex in (container, self._graph.parents[container]):
            if vertex not in self._known:
                self._known[vertex] = self._estimate(vertex)
            if sharing := self._known[vertex]:
                return sharing
        return _Sharing(0, 0)

    def _estimate(self, container: int) -> _Sharing | None:
        if not _is_many_alike(self._graph, container):
            return None
        items = [self._weigh(item, container) for item in self._items(container)]
        if len(items) < _ENOUGH_ITEMS:
            return None
        # A few heavy items were opened for being heavy, and are not typical of the remainder.
        typical = statistics.quantiles([size for size, _, _ in items], n=10)[-1]
        counted = [(min(size, typical), shared / size) for size, shared, _ in items if size]
        # The container's own bytes are the sample's numbers and references, which nobody shares.
        total = sum(size for size, _ in counted) + self._graph.sizes[container]
        holders = [holder for _, shared, holder in items if shared] or [0]
        share = sum(size * part for size, part in counted) / total
        return _Sharing(share, statistics.mode(holders))

    def _items(self, container: int) -> Iterator[int]:
        item, end = container + 1, container + self._counts[container]
        while item < end:
            if item not in self._remainders:
                yield item
            item += self._counts[item]

    def _weigh(self, item: int, container: int) -> tuple[int, int, int]:
        """An item's bytes, those of them that are held from outside, and their dominator."""
        graph, inside = self._graph, range(container, container + self._counts[container])
        size = shared = holder = shared_until = 0
        vertex = item
        while vertex < item + self._counts[item]:
            recurs = any(other in inside for other in graph.other_holders.get(vertex, ()))
            if recurs or vertex in self._taken or vertex in self._remainders:
                vertex += self._counts[vertex]  # the remainder pays only for references to these
                continue
            if self._dominators[vertex] < container:
                holder = self._dominators[vertex]
                shared_until = max(shared_until, vertex + self._counts[vertex])
            size += graph.sizes[vertex]
            if vertex < shared_until:
                shared += graph.sizes[vertex]
            vertex += 1
        return size, shared, holder


def _is_many_alike(graph: Graph, vertex: int) -> bool:
    """Whether a vertex is a container of items, and not the attributes of some object."""
    obj, holder = graph.objects[vertex], graph.objects[graph.parents[vertex]]
    reduction = graph.reductions.get(id(holder))
    is_state = reduction is not None and reduction[2] is obj
    return issubclass(type(obj), _CONTAINERS) and not is_state
