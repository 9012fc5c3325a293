"""Tensors that a loop keeps from each of its passes."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from closure_probe import paths
from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Block, total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import Moment, main_path, shrunk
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


def in_containers(moment: Moment) -> Iterator[Finding]:
    by_holder: dict[str, list[Block]] = collections.defaultdict(list)
    made = (block for block in moment.blocks if block.role in tensors.MADE_BY_THE_STEP)
    for blocks in tensors.by_maker(made):
        if len(blocks) >= SEVERAL and (holder := tensors.container_of(blocks)):
            by_holder[holder] += blocks
    for holder, blocks in by_holder.items():
        if total(blocks) < max(moment.bytes / 4, _SMALLEST_PILE) or holder in moment.ledger.awaited:
            continue
        if tensors.rounds(blocks) >= SEVERAL:
            yield _from_passes(holder, blocks, moment)
        elif all(_is_kept_only_by_hook(block, moment) for block in blocks):
            size, saving = format_size(total(blocks)), moment.saving(shrunk(blocks[:-1], 0))
            message = f"{holder} holds {len(blocks):,} outputs of hooked modules, {size} in all."
            yield Finding("piled-up", main_path(blocks), message, _KEEP_LESS, saving)


def _from_passes(holder: str, blocks: Sequence[Block], moment: Moment) -> Finding:
    passes, size, path = tensors.rounds(blocks), total(blocks), main_path(blocks)
    latest = max(blocks, key=lambda block: block.born).place.round
    earlier = [block for block in blocks if block.place.round != latest]
    message = (
        f"{holder} holds {len(blocks):,} tensors from {passes:,} passes, {format_size(size)} in "
        f"all. Each pass adds {format_size(size // passes)}."
    )
    if joined := [b for b in moment.around if b.operator in _JOINING and b.size * 2 > size]:
        message += " Joining them takes as much again."
        saving = moment.saving(shrunk([*earlier, *joined], 0))
        return Finding("gathered-predictions", path, message, _REDUCE_EACH, saving)
    return Finding("piled-up", path, message, _KEEP_LESS, moment.saving(shrunk(earlier, 0)))


def _is_kept_only_by_hook(block: Block, moment: Moment) -> bool:
    """With a graph, a layer's output is most often saved anyway."""
    hooked = (paths.is_within(block.place.module, each) for each in moment.ledger.models.hooked)
    return not block.place.makes_graph and any(hooked)


def gathered_by_library(moment: Moment) -> Iterator[Finding]:
    """Predictions that no variable shows: one tensor that is joined ever longer, or a Trainer's."""
    made = [block for block in moment.around if block.role in tensors.MADE_BY_THE_STEP]
    gathered = [*_lengthened(made), *_kept_by_trainer(moment.live(made))]
    if gathered and (live := moment.live(gathered)) and total(live) >= moment.bytes / 4:
        is_trainers = any(map(_is_trainers, live))
        yield Finding(
            "gathered-predictions",
            main_path(live),
            f"The outputs of all batches are gathered, and take {format_size(total(live))}.",
            _REDUCE_IN_TRAINER if is_trainers else _REDUCE_EACH,
            moment.saving(shrunk(gathered, 0)),
        )


def _lengthened(blocks: Sequence[Block]) -> Iterator[Block]:
    """The forms that one tensor took, where a line outside any model joined a batch onto it."""
    outside = (b for b in blocks if not (b.place.module or b.place.makes_graph))
    joined = (b for b in outside if b.operator in _JOINING or _is_trainers(b))
    for each in tensors.by_maker(joined):
        largest = max(block.size for block in each)
        # One line may join predictions and labels in turn.
        large = [block for block in each if block.size * 4 >= largest]
        growing = sum(a.size < b.size and b.born < a.died for a, b in itertools.pairwise(large))
        if growing + 1 >= SEVERAL:
            yield from each


def _kept_by_trainer(live: Sequence[Block]) -> Iterator[Block]:
    """With `eval_do_concat_batches=False` they stay as the model made them."""
    outputs = (
        b for b in live if b.place.model_call and _is_trainers_file(b.place.model_call.site.inner)
    )
    for each in tensors.by_maker(outputs):
        if tensors.rounds(each) >= SEVERAL and not each[0].place.makes_graph:
            yield from each[:-1]


def _is_trainers(block: Block) -> bool:
    call = block.place.model_call
    return _is_trainers_file(call.site.inner if call else block.place.inner)


def _is_trainers_file(line: tuple[str, int] | None) -> bool:
    return bool(line and _TRAINERS_FILE.search(line[0]))
