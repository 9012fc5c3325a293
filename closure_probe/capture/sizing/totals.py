"""A graph whose sizes add up to the real pickle's length, to the byte."""

from __future__ import annotations

import contextlib
import pickle
import sys

from closure_probe.capture.sizing import overlap, unsampled
from closure_probe.capture.sizing.counter import Omit, count
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.races import retried
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.capture.sizing.sampling import ALLOWANCE, Sample
from closure_probe.capture.sizing.walker import MAX_DEPTH, walk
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
) -> Graph:
    """The graph of `root`'s pickle, in which what `omit` picks weighs nothing.

    Before Python 3.12, only the recursion limit keeps the C pickler within its stack. Where that is
    raised, everything is walked first, unless `root` `is_pickled_next` by Ray, at the same risk.
    """
    is_safe = sys.version_info >= (3, 12) or sys.getrecursionlimit() <= _SAFE_RECURSION_LIMIT
    reducer, graph = reducer or Reducer(), None
    with ray_core.dry_run():
        if is_safe or is_pickled_next:
            with contextlib.suppress(RecursionError):
                graph = _sampled(root, Sample(reducer, omit, _SAMPLED_DEPTH))
        graph = graph or walk(root, Sample(reducer, omit, deepest=None))
        settle(graph, _length(graph, reducer, omit))
    if graph.too_deep is not None:
        graph.failures[graph.too_deep] = (
            "it is nested more deeply than pickle can follow, which is as far as the recursion "
            f"limit allows and at most {MAX_DEPTH:,} levels"
        )
    return graph


def _sampled(root: object, sample: Sample) -> Graph:
    """The graph of what is worth naming. Where its tails hide more of that, it is built again."""
    sample.open([root], ALLOWANCE)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        graph = walk(root, sample)
        outcome = unsampled.weigh_remainders(graph, sample)
        if not rounds_left or not (
            unsampled.open_suspects(outcome, sample) or unsampled.open_if_small(graph, sample)
        ):
            break
    overlap.link(graph, outcome.references)
    return graph


def _length(graph: Graph, reducer: Reducer, omit: Omit | None) -> int:
    """The real length or, where there is no such pickle, the walk's own sum."""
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
    """Give the framing to the root, and take any excess from the tails or the largest vertices."""
    sizes = graph.sizes
    excess = sum(sizes) - total
    if excess <= 0:
        sizes[0] -= excess
        return
    folded = sum(sizes[remainder] for remainder in graph.remainders)
    for remainder in graph.remainders if folded else ():
        sizes[remainder] -= min(sizes[remainder] * excess // folded, sizes[remainder])
    excess = sum(sizes) - total
    for vertex in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        taken = min(excess, sizes[vertex])
        sizes[vertex] -= taken
        excess -= taken
