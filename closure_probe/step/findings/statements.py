"""Single statements that take far more memory than their result needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import PeakSnapshot, path_of, shrunk
from closure_probe.step.analysis.tensors import MADE_BY_THE_STEP, grouped
from closure_probe.tree import Finding

_RESHAPING = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")
_REDUCTIONS = (
    *("sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "logsumexp", "prod"),
    *("min", "max", "amin", "amax", "argmin", "argmax", "all", "any"),
)
_PRODUCTS = ("linear", "matmul", "bmm", "conv1d", "conv2d", "softmax")
_LONGEST_CHAIN, _CHUNKS = 12, 8
_WITHOUT_PAIRS = (
    "For distances use torch.cdist(a, b), and for sums of products a @ b.mT or torch.einsum. "
    "Otherwise work through one of the tensors in chunks."
)
_IN_CHUNKS = (
    f"Split one of the two tensors into {_CHUNKS} chunks, and take each as far as the layer that "
    "shrinks the pairs. In training, do so inside torch.utils.checkpoint.checkpoint(..., "
    "use_reentrant=False)."
)


def mask_indexing(snapshot: PeakSnapshot) -> Iterator[Finding]:
    indices = (
        allocation for allocation in snapshot.allocations if is_mask_index(allocation.operators)
    )
    for path, allocations in grouped(
        indices, lambda allocation: path_of(allocation.place.line)
    ).items():
        if total(allocations) >= snapshot.bytes / 5:
            yield mask_finding(path, total(allocations))


def is_mask_index(operators: Sequence[str]) -> bool:
    """Whether memory was allocated in a `nonzero` that indexing called."""
    if "aten::nonzero" not in operators:
        return False
    return any("index" in name for name in operators[: operators.index("aten::nonzero")])


def mask_finding(path: str, size: int) -> Finding:
    return Finding(
        "mask-indexing",
        path,
        f"Indexing through a mask builds {format_size(size)} of int64 indices, one for each axis "
        "of each selected element.",
        "Use torch.where(mask, new, x), x.masked_fill(mask, value) or x.clamp(...) in its place.",
        size,
    )


def fragmentation_finding(path: str, asked: int, unused: int) -> Finding:
    return Finding(
        "fragmentation",
        path,
        f"The device had room for {format_size(asked)}, but {format_size(unused)} of that room "
        "was reserved in pieces that are too small.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the process starts.",
        unused,
    )


def cap_finding(path: str, allowed: int) -> Finding:
    return Finding(
        "memory-cap",
        path,
        f"The device had room, but this process may use only {format_size(allowed)} of it.",
        "Raise the share that is given to torch.cuda.set_per_process_memory_fraction, and run "
        "fewer processes on that device.",
    )


def copied_views(snapshot: PeakSnapshot) -> Iterator[Finding]:
    copies = (
        allocation for allocation in snapshot.around if is_copied_view(allocation.event.record)
    )
    for line, allocations in grouped(copies, lambda allocation: allocation.place.line).items():
        if (size := total(snapshot.live(allocations))) >= snapshot.bytes / 5:
            saving = snapshot.saving(shrunk(allocations, 0))
            yield copy_finding(path_of(line), allocations[0].event.record, size, saving)


def is_copied_view(record: MemoryRecord) -> bool:
    return record.copies_repeats and _called(record) in _RESHAPING


def _called(record: MemoryRecord) -> str:
    return record.operators[0].removeprefix("aten::")


def copy_finding(path: str, copy: MemoryRecord, size: int, saving: int) -> Finding:
    return Finding(
        "copied-view",
        path,
        f"{_called(copy)}() copies a view that shows its elements several times, as expand() and "
        f"unfold() give. The view is free, and the copy takes {format_size(size)}.",
        "Compute on the view as it is, and let operators broadcast or reduce over its axes. "
        "Otherwise reshape one slice at a time.",
        saving,
    )


def reduced_broadcasts(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find all pairs being spelled out only to be summed, as in pairwise distances."""
    forward = [allocation for allocation in snapshot.around if not allocation.event.is_backward]
    chains: dict[tuple[str, int], list[Allocation]] = {}
    for position, allocation in enumerate(forward):
        if allocation.event.record.is_broadcast:
            chain = _until_reduced(forward[position : position + _LONGEST_CHAIN])
            chains.setdefault(allocation.place.line, []).extend(chain)
    for line, chain in ((line, chain) for line, chain in chains.items() if chain):
        places, size = {allocation.place for allocation in chain}, chain[0].size
        backward = [a for a in snapshot.around if a.event.is_backward and a.place in places]
        large = [allocation for allocation in (*chain, *backward) if allocation.size * 2 > size]
        is_projected = not _is_made_by(chain[-1], _REDUCTIONS)
        if is_projected and sum(_is_made_by(allocation, _PRODUCTS) for allocation in chain) > 1:
            continue  # it is in chunks already
        saving = snapshot.saving(shrunk(large, 1 / _CHUNKS if is_projected else 0))
        if saving >= snapshot.bytes / 5:
            fix = _IN_CHUNKS if is_projected else _WITHOUT_PAIRS
            yield broadcast_finding(path_of(line), size, saving, is_reduced=True, fix=fix)


def _until_reduced(following: Sequence[Allocation]) -> list[Allocation]:
    """A broadcast and what is made from it, up to a reduction or a layer that shrinks it.

    It is empty if neither follows.
    """
    first = following[0]
    for count, allocation in enumerate(following):
        is_product = _is_made_by(allocation, _PRODUCTS)
        if (
            is_product or _is_made_by(allocation, _REDUCTIONS)
        ) and allocation.size * 2 <= first.size:
            return list(following[: count + 1])
        is_nearby = (
            allocation.place.call is first.place.call or allocation.place.line == first.place.line
        )
        if is_product or not is_nearby:
            break
    return []


def _is_made_by(allocation: Allocation, operators: Sequence[str]) -> bool:
    return any(name.removeprefix("aten::") in operators for name in allocation.operators)


def broadcast_finding(
    path: str, size: int, saving: int, *, is_reduced: bool, fix: str = _WITHOUT_PAIRS
) -> Finding:
    return Finding(
        "reduced-broadcast",
        path,
        f"Broadcasting spells out every pair of elements, in {format_size(size)}"
        f"{', only to reduce that at once' if is_reduced else ''}.",
        fix,
        saving,
    )


def large_temporaries(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find statements that hold several like-sized results at once.

    What a module or an optimizer allocates does not count against the line that calls it.
    """
    own = (
        allocation
        for allocation in snapshot.allocations
        if (allocation.end or snapshot.ran_out) and allocation.role in MADE_BY_THE_STEP
        if not (
            allocation.place.is_in_optimizer
            or (allocation.place.call and allocation.place.call.is_module)
        )
    )
    blamed: set[str] = set()
    for allocations in grouped(own, lambda allocation: allocation.place.visit).values():
        largest = max(allocation.size for allocation in allocations)
        large = [allocation for allocation in allocations if allocation.size * 2 >= largest]
        operators = {
            allocation.event.record.operator: allocation.event.is_backward for allocation in large
        }
        # Even a lean line has a few gradients in flight, so those count half.
        weight = len(operators) - sum(operators.values()) / 2
        is_heavy = weight >= SEVERAL and total(large) >= snapshot.bytes * 0.4
        if is_heavy and (path := path_of(large[0].place.line)) not in blamed:
            blamed.add(path)
            yield Finding(
                "large-temporary",
                path,
                f"It holds {len(large):,} short-lived tensors of up to {format_size(largest)} at "
                f"once, which is {total(large) / snapshot.bytes:.0%} of the peak.",
                "Use a fused or in-place form, let constants broadcast, or work through the batch "
                "in chunks.",
                total(large) - largest,
            )
