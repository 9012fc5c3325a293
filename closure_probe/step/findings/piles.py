"""Tensors that a loop keeps from each of its passes."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import PeakSnapshot, main_path, shrunk
from closure_probe.tree import Finding

_SMALLEST_PILE = 2**16
_JOINING = ("aten::cat", "aten::concat", "aten::concatenate", "aten::stack", "aten::vstack")
_TRAINERS_FILE = re.compile(r"transformers[/\\]trainer\w*\.py$")

_KEEP_LESS = (
    "Keep only what is needed of each, such as a mean or an .item(), or empty it after each pass. "
    "If a hook fills it, remove() the hook when it has served."
)
_REDUCE_EACH = (
    "Reduce each batch before keeping it, as with logits.argmax(-1), or update the metric batch "
    "by batch."
)
_REDUCE_IN_TRAINER = (
    "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1) to the Trainer, "
    "or set prediction_loss_only=True. On a GPU, eval_accumulation_steps moves them to the CPU."
)


def in_containers(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find containers that gain tensors on each pass of a loop, or from forward hooks.

    Batches that were made in advance and then handed to a model are inputs, and are not reported.
    """
    by_holder: dict[Path, list[Allocation]] = collections.defaultdict(list)
    made = (
        allocation
        for allocation in snapshot.allocations
        if allocation.role in tensors.MADE_BY_THE_STEP
    )
    for alike in tensors.by_maker(made):
        allocations = tensors.piled(alike) or alike
        if len(allocations) >= SEVERAL and (holder := tensors.container_of(allocations)):
            by_holder[holder] += allocations
    for holder, allocations in by_holder.items():
        if (
            total(allocations) < max(snapshot.bytes / 4, _SMALLEST_PILE)
            or holder in snapshot.log.awaited
        ):
            continue
        if tensors.rounds(allocations) >= SEVERAL:
            yield _from_passes(holder, allocations, snapshot)
        elif all(_is_kept_only_by_hook(allocation, snapshot) for allocation in allocations):
            size, saving = (
                format_size(total(allocations)),
                snapshot.saving(shrunk(allocations[:-1], 0)),
            )
            message = (
                f"{holder} holds {len(allocations):,} outputs of hooked modules, {size} in all."
            )
            yield Finding("piled-up", main_path(allocations), message, _KEEP_LESS, saving)


def _from_passes(
    holder: Path, allocations: Sequence[Allocation], snapshot: PeakSnapshot
) -> Finding:
    passes, size, path = tensors.rounds(allocations), total(allocations), main_path(allocations)
    latest = max(allocations, key=lambda allocation: allocation.born).place.round
    earlier = [allocation for allocation in allocations if allocation.place.round != latest]
    message = (
        f"{holder} holds {len(allocations):,} tensors from {passes:,} passes, "
        f"{format_size(size)} in all. Each pass adds {format_size(size // passes)}."
    )
    if joined := [a for a in snapshot.around if a.operator in _JOINING and a.size * 2 > size]:
        message += " Joining them takes as much again."
        saving = snapshot.saving(shrunk([*earlier, *joined], 0))
        return Finding("gathered-predictions", path, message, _REDUCE_EACH, saving)
    return Finding("piled-up", path, message, _KEEP_LESS, snapshot.saving(shrunk(earlier, 0)))


def _is_kept_only_by_hook(allocation: Allocation, snapshot: PeakSnapshot) -> bool:
    """Whether a hooked module made it with no graph. A graph would most often save it anyway."""
    module = allocation.place.module
    hooked = (
        module and module.is_within(hooked_module) for hooked_module in snapshot.log.models.hooked
    )
    return not allocation.place.makes_graph and any(hooked)


def gathered_by_library(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find gathered predictions that no variable shows.

    They are either one tensor that is concatenated ever longer, or kept by Hugging Face's
    `Trainer`.
    """
    made = [
        allocation for allocation in snapshot.around if allocation.role in tensors.MADE_BY_THE_STEP
    ]
    gathered = [*_lengthened(made), *_kept_by_trainer(snapshot.live(made))]
    if gathered and (live := snapshot.live(gathered)) and total(live) >= snapshot.bytes / 4:
        is_trainers = any(map(_is_trainers, live))
        yield Finding(
            "gathered-predictions",
            main_path(live),
            f"The outputs of all batches are gathered, and take {format_size(total(live))}.",
            _REDUCE_IN_TRAINER if is_trainers else _REDUCE_EACH,
            snapshot.saving(shrunk(gathered, 0)),
        )


def _lengthened(allocations: Sequence[Allocation]) -> Iterator[Allocation]:
    """Each version of a tensor that a line outside any model keeps concatenating batches onto."""
    outside = (a for a in allocations if not (a.place.module or a.place.makes_graph))
    joined = (a for a in outside if a.operator in _JOINING or _is_trainers(a))
    for group in tensors.by_maker(joined):
        largest = max(allocation.size for allocation in group)
        # One line may join predictions and labels in turn.
        large = [allocation for allocation in group if allocation.size * 4 >= largest]
        growing = sum(a.size < b.size and b.born < a.died for a, b in itertools.pairwise(large))
        if growing + 1 >= SEVERAL:
            yield from group


def _kept_by_trainer(live: Sequence[Allocation]) -> Iterator[Allocation]:
    """The model's outputs that a `Trainer` keeps apart, with `eval_do_concat_batches=False`."""
    outputs = (
        a for a in live if a.place.model_call and _is_trainers_file(a.place.model_call.site.inner)
    )
    for group in tensors.by_maker(outputs):
        if tensors.rounds(group) >= SEVERAL and not group[0].place.makes_graph:
            yield from group[:-1]


def _is_trainers(allocation: Allocation) -> bool:
    call = allocation.place.model_call
    return _is_trainers_file(call.site.inner if call else allocation.place.inner)


def _is_trainers_file(line: tuple[str, int] | None) -> bool:
    return bool(line and _TRAINERS_FILE.search(line[0]))
