"""Memory that is held and not used: through a small view, by a spent variable, or in a cycle."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator

from closure_probe.sizes import format_size
from closure_probe.step.analysis import holders, tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, shrunk
from closure_probe.step.findings.retained import of_earlier_rounds
from closure_probe.tree import Finding

CYCLE_CODE = "reference-cycle"


def pinning_views(snapshot: PeakSnapshot) -> Iterator[Finding]:
    by_place = tensors.grouped(snapshot.allocations, lambda a: (a.maker, a.place.module))
    for allocations in by_place.values():
        seen = [allocation for allocation in allocations if allocation.viewed_bytes]
        pinned = [allocation for allocation in seen if allocation.pinned_from < allocation.died]
        if len(pinned) * 2 <= len(seen) or total(allocations) < snapshot.bytes / 5:
            continue
        first, passes = pinned[0], tensors.rounds(allocations)
        viewed = statistics.median_low(allocation.viewed_bytes for allocation in pinned)
        if passes >= SEVERAL:
            changes = _until_the_next(allocations)
            growth = f" Each pass adds {format_size(total(allocations) // passes)}."
        else:
            idle = (
                allocation for allocation in pinned if not allocation.place.makes_graph
            )  # or backward needs it
            changes, growth = _freed_at({a: a.pinned_from for a in idle}, snapshot), ""
        if (saving := snapshot.saving(changes, viewed * len(changes))) >= snapshot.bytes / 5:
            yield Finding(
                "pinning-view",
                main_path(allocations),
                f"{tensors.container_of(allocations) or first.holder} holds a view of "
                f"{format_size(viewed)}, which keeps all {format_size(first.size)} of the tensor "
                f"that it is from.{growth}",
                "Keep a .clone() of the view, as in hidden[:, 0].clone().",
                saving,
            )


def unread_variables(snapshot: PeakSnapshot) -> Iterator[Finding]:
    by_name: dict[str, dict[Allocation, float]] = {}
    for allocations in tensors.by_maker(a for a in snapshot.allocations if not a.is_the_models):
        seen = [allocation for allocation in allocations if allocation.holder]
        unread = [allocation for allocation in seen if allocation.unread_from < allocation.died]
        if unread and unread[0].unread_names:
            # A scan sees only the ends of a long container, which then speak for all of it.
            is_sampled = len(unread) == len(seen) >= holders.LAST_ITEMS
            since = min(allocation.unread_from for allocation in unread)
            held = dict.fromkeys(allocations if is_sampled else unread, since)
            by_name.setdefault(", ".join(unread[0].unread_names), {}).update(held)
    for name, held in by_name.items():
        if (saving := snapshot.saving(_freed_at(held, snapshot))) >= snapshot.bytes / 10:
            yield Finding(
                "unread-variable",
                main_path(held),
                f"{format_size(total(held))} stay because of {name}, which no later line reads.",
                f"Add `del {name}` after the last use.",
                saving,
            )


def _freed_at(since: dict[Allocation, float], snapshot: PeakSnapshot) -> dict[Allocation, Life]:
    """The changes that free each allocation where it was found idle, or before memory ran out."""
    if snapshot.ran_out:
        return shrunk(since, 0)
    return {
        allocation: Life(allocation.size, allocation.born, position + 0.5)
        for allocation, position in since.items()
    }


def cycles(snapshot: PeakSnapshot) -> Iterator[Finding]:
    unheld = tensors.unheld(snapshot.allocations)
    garbage = [
        allocation for allocation in unheld if allocation.end and allocation.end.record.is_collected
    ]
    earlier = of_earlier_rounds(tensors.by_maker(garbage))
    if not earlier or total(earlier) < snapshot.bytes / 4:
        return
    held = f"{format_size(total(earlier))} from {tensors.rounds(earlier):,} earlier passes"
    message = f"Only reference cycles hold {held}, until Python's garbage collector runs."
    fix = (
        "Break the cycle when the pass ends, or make one of its references a weakref. Calling "
        "gc.collect() after each pass works too, and is slow."
    )
    # Torch's own operators have a namespace, and an autograd function goes by its class.
    if own := [
        a.operator for a in earlier if a.operator.isidentifier() and not a.event.is_backward
    ]:
        message += (
            f" {own[0]}.forward makes part of that, and an output that is kept on ctx is a cycle."
        )
        fix = "Pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors."
    makers = {allocation.maker for allocation in earlier}
    alike = tensors.by_maker(
        allocation for allocation in snapshot.around if allocation.maker in makers
    )
    changes = {a: life for group in alike for a, life in _until_the_next(group).items()}
    yield Finding(CYCLE_CODE, main_path(earlier), message, fix, snapshot.saving(changes))


def _until_the_next(allocations: list[Allocation]) -> dict[Allocation, Life]:
    """The changes that free each of some like allocations as a later pass makes the next."""
    by_module = tensors.grouped(allocations, lambda allocation: allocation.place.module)
    pairs = (pair for group in by_module.values() for pair in itertools.pairwise(group))
    return {a: Life(a.size, a.born, min(later.born - 0.5, a.died)) for a, later in pairs}
