"""The two tensors that make a transformer heavy: its logits and its attention matrices."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_profiler import LOG_SOFTMAX, UNFUSED_ATTENTION
from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import PeakSnapshot, main_path, shrunk
from closure_probe.step.analysis.tensors import MADE_BY_THE_STEP
from closure_probe.tree import Finding
from closure_probe.usage import Role

_LARGE_VOCABULARY, _CHUNKS, _SHORTEST_SEQUENCE = 1000, 8, 16
_PROJECTIONS = ("aten::linear", "aten::matmul", "aten::addmm", "aten::mm", "aten::einsum")


def logits(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find logits over a large vocabulary that, with tensors of their shape, fill the peak."""
    made = _made_by_the_step(snapshot)
    losses = [
        allocation
        for allocation in made
        if LOG_SOFTMAX in allocation.operators and allocation.shape
    ]
    # Take the largest: a position embedding may be as long as a hidden layer is wide.
    sizes = [allocation.shape[-1] for allocation in losses] or snapshot.log.models.vocabularies
    classes = max(sizes, default=0)
    projected = [
        allocation
        for allocation in made
        if allocation.operator in _PROJECTIONS or allocation.is_recomputed
        if allocation.shape[1:][-1:] == (classes,) and LOG_SOFTMAX not in allocation.operators
    ]
    if classes < _LARGE_VOCABULARY or not projected or _is_chunked(projected, made):
        return
    shape = max(projected, key=lambda allocation: allocation.size).shape
    # Logits shifted by one token are a little smaller. A weight's gradient may have that axis too.
    alike = [
        allocation
        for allocation in made
        if shape[-1] in allocation.shape
        and 0.5 <= math.prod(allocation.shape) / math.prod(shape) <= 1
        if not _is_weight_shaped(allocation, snapshot)
    ]
    live = snapshot.live(alike)
    saving = snapshot.saving(shrunk(alike, 1 / _CHUNKS)) if total(live) >= snapshot.bytes / 4 else 0
    if saving < snapshot.bytes / 10:
        return
    fix = (
        f"Apply the output layer and the loss to the hidden states in {_CHUNKS} chunks, each "
        "inside torch.utils.checkpoint.checkpoint(..., use_reentrant=False), or use a fused "
        "linear cross entropy."
        if losses
        else "Apply the output layer only to the positions that are needed, as logits_to_keep=1 "
        f"does in Hugging Face's models, or to {_CHUNKS} chunks in turn."
    )
    message = (
        f"Logits of shape {shape}, over a vocabulary of {shape[-1]:,}, and what is made from them "
        f"take {format_size(total(live))}."
    )
    yield Finding("large-logits", main_path(live), message, fix, saving)


def _is_chunked(projected: Sequence[Allocation], made: Sequence[Allocation]) -> bool:
    """Whether logits are chunked already: recomputed, or made several times in a model's call."""
    calls = {allocation.place.model_call for allocation in made}
    fewest = min(collections.Counter(c.callee for c in calls if c).values(), default=math.inf)
    heads = {allocation.event.record.operator for allocation in projected}
    return len(heads) >= 2 * fewest or any(allocation.is_recomputed for allocation in projected)


def _is_weight_shaped(allocation: Allocation, snapshot: PeakSnapshot) -> bool:
    gradients = snapshot.by_role[Role.GRADIENTS] if allocation.event.is_backward else ()
    return any(sorted(gradient.shape) == sorted(allocation.shape) for gradient in gradients)


def attention(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find attention matrices: a softmax over a batched product, and all tensors of that shape."""
    made = _made_by_the_step(snapshot)
    products = {_matrices(allocation) for allocation in made if _runs(allocation, "bmm")}
    softmaxes = [a for a in made if _runs(a, "softmax") and _matrices(a) in products - {None}]
    forms = {_matrices(allocation) for allocation in softmaxes}
    alike = [allocation for allocation in made if _matrices(allocation) in forms]
    live = snapshot.live(alike)
    saving = snapshot.saving(shrunk(alike, 0)) if total(live) >= snapshot.bytes / 5 else 0
    if saving < snapshot.bytes / 10:
        return
    shape = max(softmaxes, key=lambda allocation: allocation.size).shape
    message = f"Attention matrices of shape {shape} take {format_size(total(live))}."
    if all(UNFUSED_ATTENTION in allocation.operators for allocation in softmaxes):
        yield Finding(
            "consider-fused-attention",
            main_path(live),
            f"{message} scaled_dot_product_attention found no fused kernel for its arguments.",
            "On the CPU it has one only without dropout, so set the attention's dropout to 0. On a "
            "GPU, torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) tells the reason.",
            saving,
        )
    else:
        yield Finding(
            "attention-matrix",
            main_path(live),
            f"{message} A fused kernel never stores them.",
            "Call torch.nn.functional.scaled_dot_product_attention, pass need_weights=False to "
            "nn.MultiheadAttention, or load a Hugging Face model with attn_implementation='sdpa'. "
            "On the CPU, the attention's dropout must be 0 too.",
            saving,
        )


def _runs(allocation: Allocation, ending: str) -> bool:
    """Whether a forward operator whose name has that ending made it. `log_softmax` is no match."""
    names = (name for name in allocation.operators if name.endswith(ending) and "log_" not in name)
    return not allocation.event.is_backward and any(names)


def _matrices(allocation: Allocation) -> tuple[int, ...] | None:
    """A batch of matrices as (count, rows, columns), however batch and heads are split, or None."""
    shape = allocation.shape
    is_batched = len(shape) > 2 and min(shape[-2:]) >= _SHORTEST_SEQUENCE
    return (math.prod(shape[:-2]), *shape[-2:]) if is_batched else None


def _made_by_the_step(snapshot: PeakSnapshot) -> list[Allocation]:
    made = (allocation for role in MADE_BY_THE_STEP for allocation in snapshot.by_role[role])
    return [allocation for allocation in made if not allocation.place.is_in_optimizer]
