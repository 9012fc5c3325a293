"""Memory that is kept when nothing will use it: graphs, views and spent variables."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from closure_probe.sizes import format_size
from closure_probe.step.analysis import holders, tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL, KeptGraph
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, path_of, shrunk
from closure_probe.step.recording.places import Call, source_at
from closure_probe.tree import Finding
from closure_probe.usage import Role

# `retained-graph`: results that keep their autograd graphs after any use for them.

RETAINED_CODE = "retained-graph"

KEEP_NO_GRAPH = (
    "Keep result.detach() or result.item() in place of a result that no later backward() needs, "
    "and evaluate under torch.no_grad()."
)
_ADD_LESS = "Add loss.item() or loss.detach(), and not the loss itself."


def graphs_with_tensors(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find graphs that a variable scan has traced to a variable, and that hold much of the peak."""
    made = (allocation for allocation in snapshot.allocations if not allocation.is_the_models)
    named = {allocation for group in _repeated(made, in_container=True) for allocation in group}
    inputs = (allocation for allocation in snapshot.allocations if allocation.role == Role.INPUTS)
    batches = of_earlier_rounds(_repeated(inputs, in_container=False))
    for graph in sorted(snapshot.kept_graphs, key=lambda graph: not graph.is_running):
        held = [
            allocation
            for allocation in _of_earlier_passes(snapshot, graph)
            if allocation not in named
        ]
        if total(held) >= snapshot.bytes / 4:
            passes = tensors.rounds(held)
            held += set(batches) - named - set(held)  # a first layer saves its input
            named.update(held)
            message = (
                f"{graph.holder} holds the graphs of {passes:,} earlier passes, and with them "
                f"{format_size(total(held))}. Each pass adds {format_size(total(held) // passes)}."
            )
            yield _finding(graph, message, snapshot.saving(shrunk(held, 0)))


def bare_graphs(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find kept graphs that hold few tensors, as after a backward pass.

    They hardly raise the peak, but their nodes pile up in the host's memory.
    """
    if not snapshot.log.backward_passes:
        return
    for graph in snapshot.kept_graphs:
        held = _of_earlier_passes(snapshot, graph)
        if total(held) < snapshot.bytes / 4:
            message = (
                f"{graph.holder} holds the graph of every pass. Their nodes stay in the host's "
                "memory, which is no part of this peak and grows for as long as the loop runs."
            )
            yield _finding(graph, message, snapshot.saving(shrunk(held, 0)))


def _finding(graph: KeptGraph, message: str, saving: int) -> Finding:
    fix = _ADD_LESS if graph.is_running else KEEP_NO_GRAPH
    return Finding(RETAINED_CODE, path_of(graph.line), message, fix, saving)


def _of_earlier_passes(snapshot: PeakSnapshot, graph: KeptGraph) -> list[Allocation]:
    """The allocations that only `graph` keeps, apart from those of the pass that is under way."""
    saved = (
        allocation for allocation in snapshot.allocations if tensors.is_in_graph(allocation, graph)
    )
    return of_earlier_rounds(_repeated(saved, in_container=False))


def _repeated(
    allocations: Iterable[Allocation], *, in_container: bool
) -> Iterator[list[Allocation]]:
    """Groups of like allocations from several passes, either in a container or not.

    Those in a container would stay even without any graph.
    """
    for group in tensors.by_maker(allocations):
        is_repeated = len({allocation.place.round for allocation in group}) >= SEVERAL
        if is_repeated and bool(tensors.container_of(group)) == in_container:
            yield group


def of_earlier_rounds(groups: Iterable[list[Allocation]]) -> list[Allocation]:
    """The allocations in `groups`, without those of each module's latest pass."""
    found: list[Allocation] = []
    for allocations in groups:
        latest = {allocation.place.module: allocation.place.round for allocation in allocations}
        found += (
            allocation
            for allocation in allocations
            if allocation.place.round != latest[allocation.place.module]
        )
    return found


# A forward pass that saves its activations for a backward pass which never comes.

UNUSED_CODE = "unused-graph"
UNUSED_CHOICE_CODE = "consider-no-grad"

_FIX = "Put the call inside `with torch.no_grad():`"


def unused_graphs(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """It is a fault for a model in `eval()`. In `train()`, backward may follow after the trace."""
    made = tensors.calls_with_graph(snapshot)
    if snapshot.ran_out and any(c.is_training and c.backward_ns is None for c in made):
        return  # its backward pass was still to come, and may go through the other models too
    for line in dict.fromkeys(call.site.line for call in made):
        on_line = [call for call in made if call.site.line == line]
        for is_training in (False, True):
            calls = [call for call in on_line if call.is_training is is_training]
            if calls and all(call.backward_ns is None for call in calls):
                changes = {a: life for c in calls for a, life in _without_graph(c, made[c])}
                yield from _unused_finding(
                    path_of(line), changes, snapshot, is_training=is_training
                )


def _unused_finding(
    path: str, changes: dict[Allocation, Life], snapshot: PeakSnapshot, *, is_training: bool
) -> Iterator[Finding]:
    if (saving := snapshot.saving(changes)) < max(snapshot.bytes / 4, 2**16):
        return
    saved = f"saves {format_size(total(snapshot.live(changes)))} for a backward pass"
    if is_training:
        message = f"This call {saved}, and the trace saw none."
        yield Finding(
            UNUSED_CHOICE_CODE, path, message, f"{_FIX}, unless one follows later.", saving
        )
    else:
        message = f"The model is in eval(), yet this call {saved} that never runs."
        yield Finding(
            UNUSED_CODE, path, message, f"{_FIX}. eval() does not turn autograd off.", saving
        )


def _without_graph(call: Call, made: Sequence[Allocation]) -> Iterator[tuple[Allocation, Life]]:
    """What outlives the call only in its graph would go once the next operator has its result."""
    runs = [list(run) for _, run in itertools.groupby(made, lambda a: a.event.record.operator)]
    for run, following in itertools.zip_longest(runs, runs[1:]):
        freed = following[-1].born + 0.5 if following else math.inf
        for tensor in run:
            outlives = tensor.end is None or tensor.end.time_ns > call.end_ns or call.outputs == ()
            if outlives and tensor.event.record.address not in call.outputs:
                yield tensor, Life(tensor.size, tensor.born, min(freed, tensor.died))


# Memory that is held and not used: through a small view, or by a spent variable.

LOADED_CODE = "consider-dropping-checkpoint"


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
            changes = tensors.freed_in_time(allocations)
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


def loaded_checkpoints(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find loaded copies of the weights that stay through training. A later line may read them."""
    shapes = snapshot.log.models.weight_shapes
    held = (a for a in snapshot.allocations if a.role is Role.OTHER and a.holder)
    for line, loaded in tensors.grouped(held, lambda allocation: allocation.place.line).items():
        copies = [allocation for allocation in loaded if tuple(sorted(allocation.shape)) in shapes]
        is_large = total(copies) >= snapshot.bytes / 10
        if is_large and snapshot.log.backward_passes and "load" in source_at(*line):
            holder = tensors.container_of(copies) or copies[0].holder
            yield Finding(
                LOADED_CODE,
                path_of(line),
                f"{holder} holds {format_size(total(copies))} from this line all through training.",
                "Once that is in the model, set each variable that leads to it to None.",
                snapshot.saving(_freed_at(dict.fromkeys(copies, copies[-1].born), snapshot)),
            )


def _freed_at(since: dict[Allocation, float], snapshot: PeakSnapshot) -> dict[Allocation, Life]:
    """The changes that free each allocation where it was found idle, or before memory ran out."""
    if snapshot.ran_out:
        return shrunk(since, 0)
    return {
        allocation: Life(allocation.size, allocation.born, position + 0.5)
        for allocation, position in since.items()
    }
