"""Which tensors of a step would be smaller under autocast.

Products, such as `linear`, give half precision, and what is made from them stays so. But
embeddings are float32, and so is the residual stream that begins with them, with all its norms.
Each product that reads the stream saves a half-precision copy of its own, in place of its input.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from closure_probe.compat.torch_profiler import UNFUSED_ATTENTION
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.analysis.snapshot import Life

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
