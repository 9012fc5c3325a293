"""A forward pass that saves its activations for a backward pass which never comes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, path_of
from closure_probe.step.recording.places import Call
from closure_probe.tree import Finding

CODE = "unused-graph"
CHOICE_CODE = "consider-no-grad"

_FIX = "Put the call inside `with torch.no_grad():`"


def find(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """It is a fault for a model in `eval()`. In `train()`, backward may follow after the trace."""
    forward = (allocation for allocation in snapshot.around if not allocation.event.is_backward)
    made = {
        c: group for c, group in tensors.grouped(forward, lambda a: a.place.model_call).items() if c
    }
    with_graph = [call for call, group in made.items() if any(a.place.makes_graph for a in group)]
    if snapshot.ran_out and any(c.is_training and c.backward_ns is None for c in with_graph):
        return  # its backward pass was still to come, and may go through the other models too
    for line in dict.fromkeys(call.site.line for call in with_graph):
        on_line = [call for call in with_graph if call.site.line == line]
        for is_training in (False, True):
            calls = [call for call in on_line if call.is_training is is_training]
            if calls and all(call.backward_ns is None for call in calls):
                changes = {a: life for c in calls for a, life in _without_graph(c, made[c])}
                yield from _finding(path_of(line), changes, snapshot, is_training=is_training)


def _finding(
    path: str, changes: dict[Allocation, Life], snapshot: PeakSnapshot, *, is_training: bool
) -> Iterator[Finding]:
    if (saving := snapshot.saving(changes)) < max(snapshot.bytes / 4, 2**16):
        return
    saved = f"saves {format_size(total(snapshot.live(changes)))} for a backward pass"
    if is_training:
        message = f"This call {saved}, and the trace saw none."
        yield Finding(CHOICE_CODE, path, message, f"{_FIX}, unless one follows later.", saving)
    else:
        message = f"The model is in eval(), yet this call {saved} that never runs."
        yield Finding(CODE, path, message, f"{_FIX}. eval() does not turn autograd off.", saving)


def _without_graph(call: Call, made: Sequence[Allocation]) -> Iterator[tuple[Allocation, Life]]:
    """What outlives the call only in its graph would go once the next operator has its result."""
    runs = [list(run) for _, run in itertools.groupby(made, lambda a: a.event.record.operator)]
    for run, following in itertools.zip_longest(runs, runs[1:]):
        freed = following[-1].born + 0.5 if following else math.inf
        for tensor in run:
            outlives = tensor.end is None or tensor.end.time_ns > call.end_ns or call.outputs == ()
            if outlives and tensor.event.record.address not in call.outputs:
                yield tensor, Life(tensor.size, tensor.born, min(freed, tensor.died))
