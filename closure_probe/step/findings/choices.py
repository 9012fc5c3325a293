"""The usual remedies for a sound step in which one role dominates. Each has its price."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Block, total
from closure_probe.step.analysis.snapshot import Life, Moment, main_path, most_of, shrunk
from closure_probe.tree import Finding
from closure_probe.usage import rolled_up

_SMALLEST_SAVING, _MICRO_BATCHES, _FEWEST_LAYERS, _DEEPEST_INDEX = 2**20, 4, 4, 3
_INDEX = re.compile(r"\[\d+\]")
_HALF_PRECISION = ("bfloat16", "float16")
_STAYS_FLOAT32 = re.compile(r"softmax|embedding|loss", re.IGNORECASE)

Offer = tuple[str, str, int] | None
"""A code, a fix and a saving, or nothing where the step has that remedy already."""


def for_main_role(moment: Moment) -> Iterator[Finding]:
    batch = _of_the_batch(moment)
    shares = {"activations": moment.live(batch)}
    shares |= {role: moment.live(moment.by_role[role]) for role in ("optimizer", "weights")}
    role = max(shares, key=lambda role: total(shares[role]))
    if (size := total(shares[role])) < moment.bytes / 3:
        return
    if role == "activations":
        layers = _layers(moment.by_role["activations"])
        is_training = moment.ledger.backward_passes and (layers or moment.ledger.optimizer_steps)
        if not is_training:
            return
        subject = "Activations take"
        offers = [
            _checkpointing(moment, layers),
            _accumulation(moment, batch),
            _autocast(moment, batch),
        ]
    elif role == "optimizer":
        subject, offers = "The optimizer's state takes", [_lighter_optimizer(moment)]
    else:
        subject, offers = "The weights take", [_half_weights(moment)]
    message = f"{subject} {size / moment.bytes:.0%} of the peak."
    for code, fix, saving in filter(None, offers):
        if saving >= max(moment.bytes / 6, _SMALLEST_SAVING):
            yield Finding(code, main_path(shares[role]), message, fix, saving)


def _of_the_batch(moment: Moment) -> list[Block]:
    """The blocks that grow with the batch. A weight's gradient on its way does not."""
    weight_sized = {block.size for block in moment.by_role["gradients"]}
    return [
        block
        for block in (*moment.by_role["activations"], *moment.by_role["temporaries"])
        if not block.place.is_in_optimizer
        if not (block.event.is_backward and block.size in weight_sized)
    ]


def _layers(activations: Sequence[Block]) -> dict[str, list[Block]]:
    """The blocks of each repeated layer, in the order of running, if there are enough layers."""
    made = [block for block in activations if not block.event.is_backward]
    for depth in range(_DEEPEST_INDEX):
        layers: dict[str, list[Block]] = {}
        for block in made:
            if indices := list(_INDEX.finditer(name := block.place.module))[depth : depth + 1]:
                layers.setdefault(name[: indices[0].end()], []).append(block)
        if len(layers) >= _FEWEST_LAYERS:
            return layers
    return {}


def _checkpointing(moment: Moment, layers: dict[str, list[Block]]) -> Offer:
    recomputed = (block.place.module for block in moment.around if block.is_recomputed)
    if not layers or any(map(_INDEX.search, recomputed)):
        return None
    names = list(layers)
    lists = list(dict.fromkeys(map(rolled_up, names)))
    makers = ({(b.place.module, b.operator) for b in each} for each in layers.values())
    if max(map(len, makers)) == 1:  # a single operator has nothing inside it to drop
        count = max(round(math.sqrt(len(names))), 2)
        length = len(names) // count
        segments = [names[n * length : (n + 1) * length] for n in range(count - 1)]
        how = f"Call checkpoint_sequential({lists[0][:-3]}, {count}, x, use_reentrant=False)"
    else:
        segments = [[name] for name in names]
        how = (
            f"Call each of {', '.join(lists)} through checkpoint(layer, x, use_reentrant=False), "
            "or call gradient_checkpointing_enable() on a Hugging Face model"
        )
    changes: dict[Block, Life] = {}
    for segment in segments:
        blocks = sorted((b for name in segment for b in layers[name]), key=lambda b: b.born)
        for of_one_pass in tensors.grouped(blocks, lambda block: block.place.round).values():
            changes |= _recomputed(of_one_pass, segment)
    fix = f"{how}. Each layer's forward pass then runs twice."
    return "consider-checkpointing", fix, moment.saving(changes)


def _recomputed(blocks: Sequence[Block], segment: Sequence[str]) -> dict[Block, Life]:
    """A checkpoint's blocks live only from the start of its own backward pass.

    Its output lives until then at least, as the next one's input.
    """
    outputs = list(filter(_may_be_an_output, blocks))[-1:]
    saved = ((block, block.end) for block in blocks if block.end and block.end.is_backward)
    own = [block for block, end in saved if end.place.module.startswith(tuple(segment))]
    start = min((block.died for block in own), default=0) - 1
    changes = {block: Life(block.size, start, block.died) for block in own}
    return changes | {b: Life(b.size, b.born, max(b.died, start)) for b in outputs}


def _may_be_an_output(block: Block) -> bool:
    """A norm's statistics and a pooling's indices are made after it."""
    is_float = block.form is not None and "float" in block.form.dtype
    return is_float and len(block.shape) > 1 and block.shape[-1] > 1


def _accumulation(moment: Moment, batch: Sequence[Block]) -> Offer:
    ledger, gradients = moment.ledger, moment.by_role["gradients"]
    if ledger.backward_passes >= 2 * max(ledger.optimizer_steps, 1):
        return None
    # The sums are there throughout, and each new gradient only until it is added to its sum.
    brief = {block: Life(block.size, block.born, block.born + 1) for block in gradients}
    saving = moment.saving(shrunk(batch, 1 / _MICRO_BATCHES) | brief, most_of(gradients))
    fix = (
        f"Split each batch in {_MICRO_BATCHES}, and call (loss / {_MICRO_BATCHES}).backward() "
        "for each part before one optimizer step, as gradient_accumulation_steps does. Batch "
        "norm then sees smaller batches."
    )
    return "consider-accumulation", fix, saving


def _autocast(moment: Moment, batch: Sequence[Block]) -> Offer:
    if any(block.form and block.form.dtype in _HALF_PRECISION for block in batch):
        return None
    # Embeddings stay in float32, and so does the stream that layer norms read them from.
    streams = {block.size for block in batch if block.operator == "aten::layer_norm"}

    def is_halved(block: Block) -> bool:
        is_stream = block.operator == "aten::add" and block.size in streams
        return _is_float32(block) and not (is_stream or _STAYS_FLOAT32.search(block.operator))

    weights = max(most_of(moment.by_role[role]) for role in ("weights", "gradients"))
    saving = moment.saving(shrunk(filter(is_halved, batch), 1 / 2), added=weights / 2)
    fix = (
        "Run the forward pass inside torch.autocast(device_type, dtype=torch.bfloat16), or set "
        "bf16=True for a Trainer. Products then have about three significant digits."
    )
    return "consider-bfloat16", fix, saving


def _half_weights(moment: Moment) -> Offer:
    fix = (
        "Convert the model and its inputs with .to(torch.bfloat16), as early as loading allows. "
        "They then have about three significant digits, so small updates are lost."
    )
    saving = moment.saving(shrunk(filter(_is_float32, moment.around), 1 / 2))
    return "consider-bfloat16", fix, saving


def _is_float32(block: Block) -> bool:
    return block.form is not None and block.form.dtype == "float32"


def _lighter_optimizer(moment: Moment) -> Offer:
    state = moment.by_role["optimizer"]
    if most_of(state) < 1.5 * most_of(moment.by_role["gradients"]):
        return None
    fix = (
        "Use torch.optim.Adafactor or plain SGD, which keep almost none. SGD with momentum keeps "
        "half. Each converges in its own way, and needs its own learning rate."
    )
    return "consider-lighter-optimizer", fix, moment.saving(shrunk(state, 0))
