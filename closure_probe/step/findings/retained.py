"""`retained-graph`: results that keep their autograd graphs after any use for them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL, KeptGraph
from closure_probe.step.analysis.snapshot import PeakSnapshot, path_of, shrunk
from closure_probe.step.recording.places import Call
from closure_probe.tree import Finding

CODE = "retained-graph"

_KEEP_LESS = (
    "Keep result.detach() or result.item() in place of a result that no later backward() needs, "
    "and evaluate under torch.no_grad()."
)
_ADD_LESS = "Add loss.item() or loss.detach(), and not the loss itself."


def graphs_with_tensors(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find kept graphs that hold much of the peak.

    Graphs that a variable scan traced to a variable come first. The others are named by the call
    that made them.
    """
    made = (allocation for allocation in snapshot.allocations if not allocation.is_the_models)
    named = {allocation for group in _repeated(made, in_container=True) for allocation in group}
    inputs = (allocation for allocation in snapshot.allocations if allocation.role == "inputs")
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
    yield from _left_by_calls(snapshot, named)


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
    fix = _ADD_LESS if graph.is_running else _KEEP_LESS
    return Finding(CODE, path_of(graph.line), message, fix, saving)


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


def _left_by_calls(snapshot: PeakSnapshot, named: set[Allocation]) -> Iterator[Finding]:
    """Find repeated calls whose graphs are alive, and not waiting for one backward pass."""
    held: collections.Counter[Call] = collections.Counter()
    for allocation in snapshot.allocations:
        call = allocation.place.call and allocation.place.call.root
        is_saved = not allocation.event.is_backward and allocation not in named
        if call and is_saved and allocation.event.record.address not in call.outputs:
            held[call] += allocation.size
    repeats = collections.defaultdict(list)
    for call in held:
        repeats[call.site.line, call.callee].append(call)

    saved: collections.Counter[str] = collections.Counter()
    counts: collections.Counter[str] = collections.Counter()
    for (line, _), calls in repeats.items():
        latest = max(call.start_ns for call in calls)
        idle = [
            call
            for call in calls
            if call.start_ns < latest
            and call.holds_graph_at(snapshot.time_ns)
            and (call.backward_ns or 0) < latest
        ]
        if len(idle) + 1 >= SEVERAL:
            path = path_of(line)
            saved[path] += sum(held[call] for call in idle)
            counts[path] = max(counts[path], len(idle))
    for path, size in saved.items():
        if size >= snapshot.bytes / 4:
            message = (
                f"The results of {counts[path]:,} earlier calls still hold their graphs, and with "
                f"them {format_size(size)}."
            )
            yield Finding(CODE, path, message, _KEEP_LESS, size)
