"""Retained sizes: the bytes that would leave the pickle if one reference were dropped.

A vertex *dominates* the objects that can be reached only through it. They go when it goes.
"""

from __future__ import annotations

from closure_probe.capture.sizing.graph import Graph, subtree_sums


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
