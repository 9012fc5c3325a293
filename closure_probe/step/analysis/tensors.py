"""Group the live allocations into like tensors, and say which variable holds each group."""

from __future__ import annotations

import collections
import itertools
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from closure_probe.paths import Path
from closure_probe.step.analysis import holders
from closure_probe.step.analysis.allocations import Allocation, any_layer, total
from closure_probe.step.analysis.graphs import SEVERAL, KeptGraph
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot
from closure_probe.step.recording.places import Call, shown_name, source_at
from closure_probe.usage import Line, Role, TensorUse

K = TypeVar("K", bound=Hashable)

MADE_BY_THE_STEP = (Role.ACTIVATIONS, Role.TEMPORARIES, Role.OTHER)

_MOST_GROUPS = 50


def grouped(
    allocations: Iterable[Allocation], key: Callable[[Allocation], K]
) -> dict[K, list[Allocation]]:
    """Group allocations by `key`, the group with the most bytes first."""
    groups = collections.defaultdict(list)
    for allocation in allocations:
        groups[key(allocation)].append(allocation)
    return dict(sorted(groups.items(), key=lambda pair: -total(pair[1])))


def by_maker(allocations: Iterable[Allocation]) -> Iterable[list[Allocation]]:
    return grouped(allocations, lambda allocation: allocation.maker).values()


def rounds(allocations: Iterable[Allocation]) -> int:
    """How many passes of a loop made `allocations`: the median over their makers and modules."""
    by_place = grouped(allocations, lambda allocation: (allocation.maker, allocation.place.module))
    return statistics.median_low(len({a.round for a in group}) for group in by_place.values())


def piled(allocations: Iterable[Allocation]) -> list[Allocation]:
    """Those that one operator of one module has made in several passes.

    That tells a pile of outputs from a hidden layer's tensor that has the same shape.
    """
    by_place = grouped(allocations, lambda allocation: (allocation.maker, allocation.place.module))
    piles = (group for group in by_place.values() if len({a.round for a in group}) >= SEVERAL)
    return [allocation for pile in piles for allocation in pile]


def leftovers(allocations: Iterable[Allocation]) -> dict[Allocation, float]:
    """Those that were still live when a later pass made their like, each with that position."""
    found: dict[Allocation, float] = {}
    for group in grouped(allocations, lambda a: (a.maker, a.place.module)).values():
        passes = [list(made) for _, made in itertools.groupby(group, lambda a: a.round)]
        for made, (following, *_) in itertools.pairwise(passes):
            found.update((a, following.born) for a in made if a.died > following.born)
    return found


def freed_in_time(allocations: Iterable[Allocation]) -> dict[Allocation, Life]:
    """The changes that free each leftover among them before a later pass makes its like."""
    return {a: Life(a.size, a.born, at - 0.5) for a, at in leftovers(allocations).items()}


def calls_with_graph(snapshot: PeakSnapshot) -> dict[Call, list[Allocation]]:
    """The calls of whole models that made a graph, each with the allocations of its forward pass.

    A cast proves nothing, since autocast gives a cached weight a graph even under `no_grad`.
    """
    forward = (allocation for allocation in snapshot.around if not allocation.event.is_backward)
    return {
        call: made
        for call, made in grouped(forward, lambda a: a.place.model_call).items()
        if call
        if call.outputs
        or {a.place for a in made if a.place.makes_graph} - {a.place for a in made if a.is_cast}
    }


def container_of(allocations: Sequence[Allocation]) -> Path | None:
    """The path of the variable that holds these like allocations, or None if too few say so.

    A variable scan sees only some of them: the two ends of a long list, and those made by then.
    """
    seen = list({allocation.holder for allocation in allocations if allocation.holder})
    is_enough = len(seen) >= max(
        min(len(allocations), holders.LAST_ITEMS) / 5, min(len(allocations), 2)
    )
    return holders.common_holder(seen) if is_enough else None


def is_in_graph(allocation: Allocation, graph: KeptGraph) -> bool:
    """Whether `allocation` may be a tensor that `graph`'s nodes saved, or one of its leaves."""
    if allocation.is_the_models:
        return False
    is_forwards = (allocation.place.line, allocation.place.module) in graph.places
    return (
        is_forwards and not allocation.event.is_backward
    ) or allocation.maker in graph.leaf_makers


def largest(snapshot: PeakSnapshot) -> tuple[TensorUse, ...]:
    in_piles = set(piled(snapshot.allocations))
    groups = grouped(snapshot.allocations, lambda a: (a.maker, a.form, a.role, a in in_piles))
    return tuple(
        _use(allocations, snapshot) for allocations in list(groups.values())[:_MOST_GROUPS]
    )


def _use(allocations: list[Allocation], snapshot: PeakSnapshot) -> TensorUse:
    first, size, passes = allocations[0], total(allocations), rounds(allocations)
    log = snapshot.log
    keeper = log.keepers.get(first.maker)
    held_by = keeper if keeper and keeper.path.root else container_of(allocations)
    if passes >= SEVERAL and not held_by:
        held_by = next((g.holder for g in snapshot.kept_graphs if is_in_graph(first, g)), None)
    held_by = held_by or log.graph_keepers.get(first.maker)
    modules = {allocation.place.module for allocation in allocations}
    module = any_layer(first.place.module) if len(modules) > 1 else first.place.module
    inner = (line_of(first.place.inner, size),) if first.place.inner else ()
    backward = size if first.event.is_backward else 0
    is_pile = held_by and passes >= SEVERAL and first.role in MADE_BY_THE_STEP
    return TensorUse(
        bytes=size,
        count=len(allocations),
        shape=first.form.shape if first.form else None,
        dtype=first.form.dtype if first.form else "",
        operator=first.operator,
        line=line_of(first.place.line, size, backward, inner),
        module=str(module or ""),
        role=first.role.value,
        held_by=str(held_by or ""),
        bytes_per_pass=size // passes if is_pile else 0,
    )


def line_of(
    line: tuple[str, int], size: int, backward: int = 0, inner: tuple[Line, ...] = ()
) -> Line:
    return Line(shown_name(line[0]), line[1], size, backward, source_at(*line), inner)
