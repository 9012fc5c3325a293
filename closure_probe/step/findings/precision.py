"""What a step would take under autocast, and what autocast's own copies of the weights take.

We go through the forward pass as autocast would. A product, such as `linear`, gives half precision.
Some operators always give float32, and CUDA has more of those than the CPU. Any other gives half
precision only if all that it reads has that. An operator that needs the other precision makes a
copy of its argument, and saves that copy for backward in the argument's place.
"""

from __future__ import annotations

import collections
import enum
import math
import re
from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_profiler import UNFUSED_ATTENTION
from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path, shrunk
from closure_probe.tree import Finding
from closure_probe.usage import Role

CACHE_CODE = "consider-autocast-cache"

_WITH_CACHE = "Enter torch.autocast once, around all the calls, with cache_enabled=True."
_WITHOUT_CACHE = "Pass cache_enabled=False to torch.autocast."
_BRIEFLY = 3
"""For about so many events, an operator needs its cast."""
_PRODUCT = re.compile(r"linear|mm$|matmul|conv|attention|einsum|lstm|gru|rnn", re.IGNORECASE)
_FLOAT32 = re.compile(r"loss|embedding|cdist|fft", re.IGNORECASE)
_FLOAT32_ON_CUDA = re.compile(
    r"softmax|layer_norm|group_norm|::(pow|square|exp|log|sum|cumsum|norm|rsqrt|softplus)$"
)


class _Rule(enum.Enum):
    HALF = enum.auto()
    FLOAT32 = enum.auto()
    AS_READ = enum.auto()


def is_float32(allocation: Allocation) -> bool:
    return allocation.form is not None and allocation.form.dtype == "float32"


def is_mixed(allocations: Sequence[Allocation]) -> bool:
    return any(a.form and a.form.dtype in ("bfloat16", "float16") for a in allocations)


def under_autocast(
    batch: Sequence[Allocation], inputs: Sequence[Allocation]
) -> dict[Allocation, Life]:
    """The changes to the allocations that grow with the batch. None if they are mixed already."""
    if is_mixed(batch):
        return {}
    floats = sorted(filter(is_float32, batch), key=lambda allocation: allocation.born)
    forward = [allocation for allocation in floats if not allocation.event.is_backward]
    halves: dict[Allocation, bool] = {}
    read_by: dict[object, list[Allocation]] = collections.defaultdict(list)
    for allocation in (*filter(is_float32, inputs), *forward):
        sources, rule = (
            read_by[allocation.event.record.operator],
            _rule(allocation.operator, allocation),
        )
        is_all_half = bool(sources) and all(halves[source] for source in sources)
        halves[allocation] = rule is _Rule.HALF or (rule is _Rule.AS_READ and is_all_half)
        if UNFUSED_ATTENTION in allocation.operators and not allocation.event.record.readers:
            halves[allocation] = False  # all but its result is in float32
        for reader in allocation.event.record.readers:
            read_by[reader].append(allocation)
    factors = {allocation: _factor(allocation, is_half) for allocation, is_half in halves.items()}
    # A gradient has the precision of the tensor that it is for, which was made on the same spot.
    spots = {(a.place, math.prod(a.shape)): halves[a] for a in forward}
    sizes = {math.prod(a.shape): halves[a] for a in forward}
    for gradient in (allocation for allocation in floats if allocation.event.is_backward):
        count = math.prod(gradient.shape)
        is_half = spots.get((gradient.place, count), sizes.get(count, False))
        factors[gradient] = 1 / 2 if is_half else 1
    return {a: Life(a.size * factor, a.born, a.died) for a, factor in factors.items()}


def _rule(operator: str, near: Allocation) -> _Rule:
    is_on_cuda = near.event.record.device != "cpu"
    if _FLOAT32.search(operator) or (is_on_cuda and _FLOAT32_ON_CUDA.search(operator)):
        return _Rule.FLOAT32
    return _Rule.HALF if _PRODUCT.search(operator) else _Rule.AS_READ


def _factor(allocation: Allocation, is_half: bool) -> float:
    """What a tensor and its copies would take, as a share of what it takes now."""
    own, other = (1 / 2, 1) if is_half else (1, 1 / 2)
    readers = allocation.event.record.readers
    copying = _Rule.FLOAT32 if is_half else _Rule.HALF
    copies = sum(_rule(reader.name, allocation) is copying for reader in readers)
    end = allocation.end
    if end and not end.is_backward and allocation.role is not Role.INPUTS:
        return own  # nothing saved it, and so nothing saves its copies
    # Backward frees it at the first operator that saved it, which may be the one that made it.
    is_replaced = copies and end and end.is_backward and end.place is not allocation.place
    return copies * other + (0 if is_replaced else own)


def weight_copies(snapshot: PeakSnapshot) -> list[Allocation]:
    """The casts of weights, which have the same size whatever the batch."""
    shapes = snapshot.log.models.weight_shapes
    casts = (a for a in snapshot.around if not a.event.is_backward and a.is_cast)
    return [cast for cast in casts if tuple(sorted(cast.shape)) in shapes]


def cache(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find weights that are cast again at each call, or whose casts stay for nothing."""
    shapes = snapshot.log.models.weight_shapes
    trained = (a for a in weight_copies(snapshot) if shapes[tuple(sorted(a.shape))])
    copies = {a: call for a in trained if (call := a.place.model_call)}
    with_graph = tensors.calls_with_graph(snapshot) if copies else {}
    repeats = tensors.leftovers(a for a, call in copies.items() if call in with_graph)
    idle = {
        a: Life(a.size, a.born, a.born + _BRIEFLY)
        for a, call in copies.items()
        if call not in with_graph and (not a.end or a.end.time_ns > call.end_ns)
    }
    for changes, what, fix in (
        (shrunk(repeats, 0), "again at each call", _WITH_CACHE),
        (idle, "and keeps the copies until its block ends", _WITHOUT_CACHE),
    ):
        if live := snapshot.live(changes):
            message = f"Autocast casts each weight {what}. That takes {format_size(total(live))}."
            yield Finding(CACHE_CODE, main_path(live), message, fix, snapshot.saving(changes))
