"""A graph whose sizes add up to the real pickle's length, to the byte."""

from __future__ import annotations

import pickle

from closure_probe.capture import shared_tails, tails
from closure_probe.capture.counter import count
from closure_probe.capture.graph import Graph
from closure_probe.capture.reducer import Reduction
from closure_probe.capture.walker import MAX_DEPTH, Omit, walk
from closure_probe.compat import ray_core


def weigh(root: object, omit: Omit | None = None) -> Graph:
    with ray_core.unpinned_refs():
        graph = walk(root, fold=tails.is_safe(), omit=omit)
        total = _count(graph)
        if shared_tails.are_overcounted(graph, total):
            shared_tails.count_once(graph)
        if shared_tails.are_overcounted(graph, total):
            graph = walk(root, fold=False, omit=omit)
            total = _count(graph)
    settle(graph, total)
    if graph.too_deep is not None:
        graph.failures[graph.too_deep] = (
            "it is nested more deeply than pickle can follow, which is as far as the recursion "
            f"limit allows and at most {MAX_DEPTH:,} levels"
        )
    return graph


def _count(graph: Graph) -> int:
    """The real length or, where there is no such pickle, the walk's own sum."""
    if graph.too_deep is None:
        try:
            return count(graph.objects[0], _with_current_classes(graph))
        except Exception as error:
            if isinstance(error.__cause__ or error, RecursionError):
                graph.too_deep = _deepest(graph)
            elif isinstance(error, pickle.PicklingError | TypeError):
                graph.failures[0] = f"{type(error).__name__}: {error}"
            else:
                raise
    return sum(graph.sizes)


def _with_current_classes(graph: Graph) -> dict[int, Reduction]:
    """Reducing a first instance caches `__slotnames__` on its class, which Ray will then send."""
    reductions = graph.reductions.copy()
    for key, (_, _, state, *_) in graph.reductions.items():
        cls = graph.objects[graph.vertices[key]]
        if issubclass(type(cls), type) and type(state) is tuple and "__slotnames__" in vars(cls):
            current = {**state[0], "__slotnames__": vars(cls)["__slotnames__"]}
            reductions[key] = (*reductions[key][:2], (current, state[1]), *reductions[key][3:])
    return reductions


def _deepest(graph: Graph) -> int:
    depths = [0]
    for parent in graph.parents[1:]:
        depths.append(depths[parent] + 1)
    return depths.index(max(depths))


def settle(graph: Graph, total: int) -> None:
    """Give the framing to the root, and take any excess from the tails or the largest vertices."""
    sizes = graph.sizes
    excess = sum(sizes) - total
    if excess <= 0:
        sizes[0] -= excess
        return
    for vertex in sorted(graph.tails or range(len(sizes)), key=sizes.__getitem__, reverse=True):
        taken = min(excess, sizes[vertex])
        sizes[vertex] -= taken
        excess -= taken
