"""Autograd graphs that the user's variables keep from one pass of a loop to the next."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from closure_probe.compat import torch_calls
from closure_probe.paths import Path
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.analysis.holders import common_holder
from closure_probe.step.recording.places import Place
from closure_probe.step.recording.segments import Origins

SEVERAL = 3
_MOST_NODES, _MOST_CARRIERS = 3000, 6


class KeptGraph(NamedTuple):
    """A variable that keeps the autograd graphs of several passes of a loop."""

    holder: Path
    line: tuple[str, int]
    """The line that made the tensors which are held."""
    is_running: bool
    """Whether the variable is a running sum, as in `total += loss`, and not a container."""
    sequences: tuple[int, ...]
    """The sequence number of one autograd node from each pass that was looked at."""
    places: frozenset[tuple[tuple[str, int], Path | None]]
    """The lines and modules that made its nodes."""
    leaf_makers: frozenset[Hashable]
    """The `maker` of each leaf tensor and its gradient. Those stay even after a backward pass."""


class Carrier(NamedTuple):
    path: Path
    lines: frozenset[tuple[str, int]]
    """The lines that made its graph."""


def kept_graphs(
    tensors: Iterable[tuple[Any, Path]], origins: Origins, live: Mapping[int | None, Allocation]
) -> Iterator[KeptGraph]:
    """Find the variables that keep graphs from several passes, given each tensor and its path.

    That is not always a mistake: a later backward pass may need them.
    """

    def contents(roots: list[Any]) -> tuple[frozenset[Any], frozenset[Hashable]]:
        nodes = list(_nodes(roots, origins, bool))
        ends = (following for node, _ in nodes for following, _ in node.next_functions)
        leaves = (end.variable for end in ends if hasattr(end, "variable"))
        both = (tensor for leaf in leaves for tensor in (leaf, torch_calls.gradient_of(leaf)))
        kept = filter(torch_calls.has_storage, both)
        allocations = filter(None, (live.get(torch_calls.address_of(tensor)) for tensor in kept))
        places = frozenset((place.line, place.module) for _, place in nodes)
        return places, frozenset(allocation.maker for allocation in allocations)

    by_line = collections.defaultdict(list)
    for tensor, path in tensors:
        if (root := torch_calls.node_of(tensor)) and (place := _origin(root, origins)):
            by_line[place.line].append((root, place, path))
            if tensor.numel() == 1 and len(terms := _terms(root, place, origins)) >= SEVERAL:
                yield KeptGraph(path, place.line, True, terms, *contents([root]))
    for line, held in by_line.items():
        rounds = {place.round: torch_calls.sequence_of(root) for root, place, _ in held}
        paths = list({path for *_, path in held})
        if min(len(rounds), len(paths)) >= SEVERAL and (holder := common_holder(paths)):
            latest = [root for root, *_ in held[-SEVERAL:]]
            yield KeptGraph(holder, line, False, tuple(rounds.values()), *contents(latest))


def carriers(tensors: Iterable[tuple[Any, Path]], origins: Origins) -> Iterator[Carrier]:
    """Find the variables whose value is made from their value of the pass before, graph and all."""
    roots = ((torch_calls.node_of(tensor), path) for tensor, path in tensors)
    latest = sorted(
        (pair for pair in roots if pair[0]), key=lambda p: -torch_calls.sequence_of(p[0])
    )
    for root, path in latest[:_MOST_CARRIERS]:
        if start := _origin(root, origins):
            places = [place for _, place in _nodes([root], origins, bool)]
            own = (p for p in places if (p.line, p.module) == (start.line, start.module))
            if len({place.round for place in own}) >= SEVERAL:
                yield Carrier(path, frozenset(place.line for place in places))


def _origin(node: Any, origins: Origins) -> Place | None:
    return origins.of(torch_calls.sequence_of(node), None)


def _terms(root: Any, start: Place, origins: Origins) -> tuple[int, ...]:
    """For a running sum such as `total += loss`, the number of one node from each addition."""

    def is_own(place: Place) -> bool:
        return place.line == start.line and not (place.call and place.call.is_module)

    nodes = _nodes([root], origins, is_own)
    return tuple({place.visit: torch_calls.sequence_of(node) for node, place in nodes}.values())


def _nodes(
    roots: list[Any], origins: Origins, is_wanted: Callable[[Place], bool]
) -> Iterator[tuple[Any, Place]]:
    """Walk an autograd graph from `roots`, through the nodes whose place `is_wanted`.

    The walk is depth first and takes the last argument first, so that in a long sum it enters one
    of the terms before it reaches `_MOST_NODES`.
    """
    pending, seen = list(roots), set(roots)
    while pending and len(seen) < _MOST_NODES:
        node = pending.pop()
        if (place := _origin(node, origins)) and is_wanted(place):
            yield node, place
            earlier = [
                following
                for following, _ in node.next_functions
                if following and following not in seen
            ]
            seen.update(earlier)
            pending += earlier
