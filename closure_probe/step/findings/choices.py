"""The usual remedies, such as checkpointing, for a step with no mistake. Each has its price."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Sequence

from closure_probe.paths import Path
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, most_of, shrunk
from closure_probe.tree import Finding

_SMALLEST_SAVING, _MICRO_BATCHES, _FEWEST_LAYERS, _DEEPEST_INDEX = 2**20, 4, 4, 3
_HALF_PRECISION = ("bfloat16", "float16")
_STAYS_FLOAT32 = re.compile(r"softmax|embedding|loss", re.IGNORECASE)

Offer = tuple[str, str, int] | None
"""A code, a fix and a saving, or nothing where the step has that remedy already."""


def for_main_role(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Offer remedies for the largest of activations, optimizer state and weights."""
    batch = _of_the_batch(snapshot)
    shares = {"activations": snapshot.live(batch)}
    shares |= {role: snapshot.live(snapshot.by_role[role]) for role in ("optimizer", "weights")}
    role = max(shares, key=lambda role: total(shares[role]))
    if (size := total(shares[role])) < snapshot.bytes / 3:
        return
    if role == "activations":
        layers = _layers(snapshot.by_role["activations"])
        is_training = snapshot.log.backward_passes and (layers or snapshot.log.optimizer_steps)
        if not is_training:
            return
        subject = "Activations take"
        offers = [
            _checkpointing(snapshot, layers),
            _accumulation(snapshot, batch),
            _autocast(snapshot, batch),
        ]
    elif role == "optimizer":
        subject, offers = "The optimizer's state takes", [_lighter_optimizer(snapshot)]
    else:
        subject, offers = "The weights take", [_half_weights(snapshot)]
    message = f"{subject} {size / snapshot.bytes:.0%} of the peak."
    for code, fix, saving in filter(None, offers):
        if saving >= max(snapshot.bytes / 6, _SMALLEST_SAVING):
            yield Finding(code, main_path(shares[role]), message, fix, saving)


def _of_the_batch(snapshot: PeakSnapshot) -> list[Allocation]:
    """The allocations that grow with the batch. Weight-sized temporaries in backward do not."""
    weight_sized = {allocation.size for allocation in snapshot.by_role["gradients"]}
    return [
        allocation
        for allocation in (*snapshot.by_role["activations"], *snapshot.by_role["temporaries"])
        if not allocation.place.is_in_optimizer
        if not (allocation.event.is_backward and allocation.size in weight_sized)
    ]


def _layers(activations: Sequence[Allocation]) -> dict[Path, list[Allocation]]:
    """The allocations of each repeated layer, in the order of running, if there are enough."""
    made = [each for each in activations if not each.event.is_backward]
    for depth in range(_DEEPEST_INDEX):
        layers: dict[Path, list[Allocation]] = {}
        for allocation in made:
            if len(around := _layers_around(allocation.place.module)) > depth:
                layers.setdefault(around[depth], []).append(allocation)
        if len(layers) >= _FEWEST_LAYERS:
            return layers
    return {}


@functools.lru_cache(maxsize=4096)
def _layers_around(module: Path | None) -> list[Path]:
    """The numbered layers that `module` is in, from the outside in."""
    if module is None:
        return []
    return [module.up_to(n + 1) for n, step in enumerate(module.steps) if step.is_index]


def _checkpointing(snapshot: PeakSnapshot, layers: dict[Path, list[Allocation]]) -> Offer:
    recomputed = (each.place.module for each in snapshot.around if each.is_recomputed)
    if not layers or any(map(_layers_around, recomputed)):
        return None
    names = list(layers)
    lists = list(dict.fromkeys(name.with_any_index() for name in names))
    makers = ({(a.place.module, a.operator) for a in each} for each in layers.values())
    if max(map(len, makers)) == 1:  # a single operator has nothing inside it to drop
        count = max(round(math.sqrt(len(names))), 2)
        length = len(names) // count
        segments = [names[n * length : (n + 1) * length] for n in range(count - 1)]
        sequential = lists[0].up_to(len(lists[0].steps) - 1)
        how = f"Call checkpoint_sequential({sequential}, {count}, x, use_reentrant=False)"
    else:
        segments = [[name] for name in names]
        how = (
            f"Call each of {', '.join(map(str, lists))} through "
            "checkpoint(layer, x, use_reentrant=False), "
            "or call gradient_checkpointing_enable() on a Hugging Face model"
        )
    changes: dict[Allocation, Life] = {}
    for segment in segments:
        allocations = sorted((a for name in segment for a in layers[name]), key=lambda a: a.born)
        for of_one_pass in tensors.grouped(
            allocations, lambda allocation: allocation.place.round
        ).values():
            changes |= _recomputed(of_one_pass, segment)
    fix = f"{how}. Each layer's forward pass then runs twice."
    return "consider-checkpointing", fix, snapshot.saving(changes)


def _recomputed(
    allocations: Sequence[Allocation], segment: Sequence[Path]
) -> dict[Allocation, Life]:
    """The lifetimes that one segment's allocations would have if it were checkpointed.

    What it saved for backward would live only from the start of the segment's own backward pass.
    Its output lives until then at least, as the next segment's input.
    """
    outputs = list(filter(_may_be_an_output, allocations))[-1:]
    saved = (
        (allocation, allocation.end)
        for allocation in allocations
        if allocation.end and allocation.end.is_backward
    )
    own = [
        each for each, end in saved if not {*segment}.isdisjoint(_layers_around(end.place.module))
    ]
    start = min((allocation.died for allocation in own), default=0) - 1
    changes = {allocation: Life(allocation.size, start, allocation.died) for allocation in own}
    return changes | {a: Life(a.size, a.born, max(a.died, start)) for a in outputs}


def _may_be_an_output(allocation: Allocation) -> bool:
    """Whether this looks like a layer's output.

    A layer's last allocation need not be: a norm's statistics and a pooling's indices come later.
    """
    is_float = allocation.form is not None and "float" in allocation.form.dtype
    return is_float and len(allocation.shape) > 1 and allocation.shape[-1] > 1


def _accumulation(snapshot: PeakSnapshot, batch: Sequence[Allocation]) -> Offer:
    log, gradients = snapshot.log, snapshot.by_role["gradients"]
    if log.backward_passes >= 2 * max(log.optimizer_steps, 1):
        return None
    # Accumulated gradients live throughout, and each new one only until it is added to them.
    brief = {
        allocation: Life(allocation.size, allocation.born, allocation.born + 1)
        for allocation in gradients
    }
    saving = snapshot.saving(shrunk(batch, 1 / _MICRO_BATCHES) | brief, most_of(gradients))
    fix = (
        f"Split each batch in {_MICRO_BATCHES}, and call (loss / {_MICRO_BATCHES}).backward() "
        "for each part before one optimizer step, as gradient_accumulation_steps does. Batch "
        "norm then sees smaller batches."
    )
    return "consider-accumulation", fix, saving


def _autocast(snapshot: PeakSnapshot, batch: Sequence[Allocation]) -> Offer:
    if any(allocation.form and allocation.form.dtype in _HALF_PRECISION for allocation in batch):
        return None
    # Embeddings stay in float32, and so does the residual stream that layer norms read.
    streams = {allocation.size for allocation in batch if allocation.operator == "aten::layer_norm"}

    def is_halved(allocation: Allocation) -> bool:
        is_stream = allocation.operator == "aten::add" and allocation.size in streams
        return _is_float32(allocation) and not (
            is_stream or _STAYS_FLOAT32.search(allocation.operator)
        )

    weights = max(most_of(snapshot.by_role[role]) for role in ("weights", "gradients"))
    saving = snapshot.saving(shrunk(filter(is_halved, batch), 1 / 2), added=weights / 2)
    fix = (
        "Run the forward pass inside torch.autocast(device_type, dtype=torch.bfloat16), or set "
        "bf16=True for a Trainer. Products then have about three significant digits."
    )
    return "consider-bfloat16", fix, saving


def _half_weights(snapshot: PeakSnapshot) -> Offer:
    fix = (
        "Convert the model and its inputs with .to(torch.bfloat16), as early as loading allows. "
        "They then have about three significant digits, so small updates are lost."
    )
    saving = snapshot.saving(shrunk(filter(_is_float32, snapshot.around), 1 / 2))
    return "consider-bfloat16", fix, saving


def _is_float32(allocation: Allocation) -> bool:
    return allocation.form is not None and allocation.form.dtype == "float32"


def _lighter_optimizer(snapshot: PeakSnapshot) -> Offer:
    state = snapshot.by_role["optimizer"]
    if most_of(state) < 1.5 * most_of(snapshot.by_role["gradients"]):
        return None
    fix = (
        "Use torch.optim.Adafactor or plain SGD, which keep almost none. SGD with momentum keeps "
        "half. Each converges in its own way, and needs its own learning rate."
    )
    return "consider-lighter-optimizer", fix, snapshot.saving(shrunk(state, 0))
