"""The usual remedies, such as checkpointing, for a step with no mistake. Each has its price."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_profiler import UNFUSED_ATTENTION
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, most_of, shrunk
from closure_probe.step.findings import checkpointing
from closure_probe.tree import Finding
from closure_probe.usage import Role

MICRO_BATCHES = 4
CHECKPOINTING_CODE = "consider-checkpointing"
ACCUMULATION_CODE = "consider-accumulation"
BFLOAT16_CODE = "consider-bfloat16"
OPTIMIZER_CODE = "consider-lighter-optimizer"

AUTOCAST = (
    "Run the forward pass inside torch.autocast(device_type, dtype=torch.bfloat16), or set "
    "bf16=True for a Trainer. Products then have about three significant digits."
)
HALF_WEIGHTS = (
    "Convert the model and its inputs with .to(torch.bfloat16), as early as loading allows. "
    "They then have about three significant digits, so small updates are lost."
)
LIGHTER_OPTIMIZER = (
    "Use torch.optim.Adafactor or plain SGD, which keep almost none. SGD with momentum keeps "
    "half. Each converges in its own way, and needs its own learning rate."
)

_SMALLEST_SAVING = 2**20

Offer = tuple[str, str, int] | None
"""A code, a fix and a saving, or nothing where the step has that remedy already."""


def for_main_role(snapshot: PeakSnapshot) -> Iterator[Finding]:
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
            yield Finding(code, main_path(shares[role]), message, fix, saving)


def of_the_batch(snapshot: PeakSnapshot) -> list[Allocation]:
    """The allocations that grow with the batch. Weight-sized temporaries in backward do not."""
    weight_sized = {allocation.size for allocation in snapshot.by_role[Role.GRADIENTS]}
    return [
        allocation
        for allocation in (*snapshot.by_role[Role.ACTIVATIONS], *snapshot.by_role[Role.TEMPORARIES])
        if not allocation.place.is_in_optimizer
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
    if not (changes := under_autocast(batch)):
        return None
    weights = max(most_of(snapshot.by_role[role]) for role in (Role.WEIGHTS, Role.GRADIENTS))
    return BFLOAT16_CODE, AUTOCAST, snapshot.saving(changes, added=weights / 2)


def _half_weights(snapshot: PeakSnapshot) -> Offer:
    halved = shrunk(filter(is_float32, snapshot.around), 1 / 2)
    return BFLOAT16_CODE, HALF_WEIGHTS, snapshot.saving(halved)


def _lighter_optimizer(snapshot: PeakSnapshot) -> Offer:
    state = snapshot.by_role[Role.OPTIMIZER]
    if most_of(state) < 1.5 * most_of(snapshot.by_role[Role.GRADIENTS]):
        return None
    return OPTIMIZER_CODE, LIGHTER_OPTIMIZER, snapshot.saving(shrunk(state, 0))


# Which tensors of a step would be smaller under autocast.
#
# Products, such as `linear`, give half precision, and what is made from them stays so. But
# embeddings are float32, and so is the residual stream that begins with them, with all its norms.
# Each product that reads the stream saves a half-precision copy of its own, in place of its input.

_HALF_PRECISION = ("bfloat16", "float16")
_STAYS_FLOAT32 = re.compile(r"softmax|embedding|loss", re.IGNORECASE)
_PRODUCT = re.compile(r"linear|mm|matmul|conv|attention|einsum", re.IGNORECASE)
_PROJECTIONS = ("aten::linear", "aten::addmm")
_OF_STREAMS = ("aten::embedding", "aten::layer_norm", "aten::rms_norm")


def under_autocast(batch: Sequence[Allocation]) -> dict[Allocation, Life]:
    """The changes to the allocations that grow with the batch. None if they are mixed already."""
    if any(allocation.form and allocation.form.dtype in _HALF_PRECISION for allocation in batch):
        return {}
    streams = {allocation.size for allocation in batch if allocation.operator in _OF_STREAMS}
    factors = {
        allocation: 1
        if allocation.size in streams and not _PRODUCT.search(allocation.operator)
        else 1 / 2
        for allocation in batch
        if is_float32(allocation) and not _STAYS_FLOAT32.search(allocation.operator)
        if UNFUSED_ATTENTION not in allocation.operators  # it computes in float32
    }
    # Attention's softmax stays float32 too, and the product after it saves a copy.
    softmaxes = (
        allocation
        for allocation in batch
        if allocation.operator == "aten::softmax" and len(allocation.shape) > 2
    )
    factors |= dict.fromkeys(softmaxes, 3 / 2)
    source, readers = None, set[object]()
    for allocation in sorted((a for a in factors if not a.event.is_backward), key=lambda a: a.born):
        if source and allocation.operator in _PROJECTIONS:
            readers.add(allocation.event.record.operator)
            factors[source] = len(readers) / 2
        elif allocation.size in streams and factors[allocation] == 1:
            source, readers = allocation, set()
        elif readers:
            source = None
    return {
        allocation: Life(allocation.size * n, allocation.born, allocation.died)
        for allocation, n in factors.items()
    }


def is_float32(allocation: Allocation) -> bool:
    return allocation.form is not None and allocation.form.dtype == "float32"
