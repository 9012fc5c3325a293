"""The usual remedies, such as checkpointing, for a step with no mistake. Most have a price."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_profiler import FOREACH
from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, most_of, shrunk
from closure_probe.step.findings import checkpointing, precision
from closure_probe.tree import Finding
from closure_probe.usage import Role

MICRO_BATCHES = 4
CHECKPOINTING_CODE = "consider-checkpointing"
ACCUMULATION_CODE = "consider-accumulation"
BFLOAT16_CODE = "consider-bfloat16"
OPTIMIZER_CODE = "consider-lighter-optimizer"
FOREACH_CODE = "consider-fused-optimizer"

AUTOCAST = (
    "Run the forward pass inside torch.autocast(device_type, dtype=torch.bfloat16), or set "
    "bf16=True for a Trainer. Products then have about three significant digits."
)
HALF_WEIGHTS = (
    "Build the model and its inputs in bfloat16 from the start, as with from_pretrained(dtype=...) "
    "or torch.set_default_dtype(torch.bfloat16). They then have about three significant digits, "
    "so small updates are lost."
)
LIGHTER_OPTIMIZER = (
    "Use torch.optim.Adafactor or plain SGD, which keep almost none. SGD with momentum keeps "
    "half. Each converges in its own way, and needs its own learning rate."
)

_SMALLEST_SAVING = 2**20

Offer = tuple[str, str, int] | None
"""A code, a fix and a saving, or nothing where the step has that remedy already."""


def for_a_whole_step(snapshot: PeakSnapshot) -> Iterator[Finding]:
    yield from _without_a_price(snapshot)
    yield from _for_main_role(snapshot)


def _for_main_role(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Offer remedies for the largest of activations, optimizer state and weights."""
    batch = of_the_batch(snapshot)
    shares = {Role.ACTIVATIONS: snapshot.live(batch)}
    shares |= {
        role: snapshot.live(snapshot.by_role[role]) for role in (Role.OPTIMIZER, Role.WEIGHTS)
    }
    role = max(shares, key=lambda role: total(shares[role]))
    if (size := total(shares[role])) < snapshot.bytes / 3:
        return
    if role == Role.ACTIVATIONS:
        layers = checkpointing.layers_of(snapshot)
        is_training = snapshot.log.backward_passes and (layers or snapshot.log.optimizer_steps)
        if not is_training:
            return
        subject = "Activations take"
        offers = [
            _checkpointing(snapshot, layers),
            _accumulation(snapshot, batch),
            _autocast(snapshot, batch),
        ]
    elif role == Role.OPTIMIZER:
        subject, offers = "The optimizer's state takes", [_lighter_optimizer(snapshot)]
    else:
        subject, offers = "The weights take", [_half_weights(snapshot)]
    message = f"{subject} {size / snapshot.bytes:.0%} of the peak."
    for code, fix, saving in filter(None, offers):
        if saving >= max(snapshot.bytes / 6, _SMALLEST_SAVING):
            has_line = any(allocation.place.lineno for allocation in shares[role])
            yield Finding(
                code, main_path(shares[role] if has_line else snapshot.around), message, fix, saving
            )


def _without_a_price(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """The remedies that leave training as it is."""
    for finding in (*_foreach(snapshot), *precision.cache(snapshot)):
        if finding.saves_bytes >= max(snapshot.bytes / 10, _SMALLEST_SAVING):
            yield finding


def _foreach(snapshot: PeakSnapshot) -> Iterator[Finding]:
    scratch = [a for a in snapshot.by_role[Role.TEMPORARIES] if a.operator.startswith(FOREACH)]
    if not (live := snapshot.live(scratch)):
        return
    message = f"The optimizer updates all weights at once, which takes {format_size(total(live))}."
    fused = snapshot.saving(shrunk(scratch, 0))
    # One weight at a time still takes up to three temporaries.
    in_turn = min(fused, total(live) - 3 * max(allocation.size for allocation in live))
    can_fuse, path = snapshot.log.models.can_fuse, main_path(live)
    if in_turn >= fused - snapshot.bytes / 10 or not can_fuse:
        how = "fused=True, or the slower foreach=False," if can_fuse else "foreach=False"
        yield Finding(FOREACH_CODE, path, message, f"Pass {how} to the optimizer.", in_turn)
    else:
        yield Finding(FOREACH_CODE, path, message, "Pass fused=True to the optimizer.", fused)


def of_the_batch(snapshot: PeakSnapshot) -> list[Allocation]:
    """The allocations that grow with the batch. Casts of weights, and their gradients, do not."""
    weight_sized = {allocation.size for allocation in snapshot.by_role[Role.GRADIENTS]}
    copies = set(precision.weight_copies(snapshot))
    weight_sized.update(copy.size for copy in copies)
    return [
        allocation
        for allocation in (*snapshot.by_role[Role.ACTIVATIONS], *snapshot.by_role[Role.TEMPORARIES])
        if not (allocation.place.is_in_optimizer or allocation in copies)
        if not (allocation.event.is_backward and allocation.size in weight_sized)
    ]


def _checkpointing(snapshot: PeakSnapshot, layers: checkpointing.Layers) -> Offer:
    if not layers or checkpointing.is_in_use(snapshot):
        return None
    return CHECKPOINTING_CODE, checkpointing.how_to(layers), checkpointing.saving(snapshot, layers)


def _accumulation(snapshot: PeakSnapshot, batch: Sequence[Allocation]) -> Offer:
    log, gradients = snapshot.log, snapshot.by_role[Role.GRADIENTS]
    if log.backward_passes >= 2 * max(log.optimizer_steps, 1):
        return None
    # Accumulated gradients live throughout, and each new one only until it is added to them.
    brief = {
        allocation: Life(allocation.size, allocation.born, allocation.born + 1)
        for allocation in gradients
    }
    saving = snapshot.saving(shrunk(batch, 1 / MICRO_BATCHES) | brief, most_of(gradients))
    return ACCUMULATION_CODE, accumulating(MICRO_BATCHES), saving


def accumulating(parts: int) -> str:
    return (
        f"Split each batch in {parts}, and call (loss / {parts}).backward() for each part before "
        "one optimizer step, as gradient_accumulation_steps does. Batch norm then sees smaller "
        "batches."
    )


def _autocast(snapshot: PeakSnapshot, batch: Sequence[Allocation]) -> Offer:
    if not (changes := precision.under_autocast(batch, snapshot.by_role[Role.INPUTS])):
        return None
    weights = max(most_of(snapshot.by_role[role]) for role in (Role.WEIGHTS, Role.GRADIENTS))
    return BFLOAT16_CODE, AUTOCAST, snapshot.saving(changes, added=weights / 2)


def _half_weights(snapshot: PeakSnapshot) -> Offer:
    halved = shrunk(filter(precision.is_float32, snapshot.around), 1 / 2)
    uncast = shrunk(precision.weight_copies(snapshot), 0)
    return BFLOAT16_CODE, HALF_WEIGHTS, snapshot.saving(halved | uncast)


def _lighter_optimizer(snapshot: PeakSnapshot) -> Offer:
    state = snapshot.by_role[Role.OPTIMIZER]
    if most_of(state) < 1.5 * most_of(snapshot.by_role[Role.GRADIENTS]):
        return None
    # SGD has no temporaries, and Adafactor has about as many as Adam.
    scratch = (a for a in snapshot.by_role[Role.TEMPORARIES] if a.place.is_in_optimizer)
    return (
        OPTIMIZER_CODE,
        LIGHTER_OPTIMIZER,
        snapshot.saving(shrunk(state, 0) | shrunk(scratch, 1 / 2)),
    )
