"""Single statements that take far more memory than their result needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from closure_probe.compat.torch_events import Allocation
from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import Moment, path_of, shrunk
from closure_probe.step.analysis.tensors import MADE_BY_THE_STEP, grouped
from closure_probe.tree import Finding

_RESHAPING = ("contiguous", "flatten", "ravel", "reshape", "reshape_as")


def mask_indexing(moment: Moment) -> Iterator[Finding]:
    indices = (block for block in moment.blocks if is_mask_index(block.operators))
    for path, blocks in grouped(indices, lambda block: path_of(block.place.line)).items():
        if total(blocks) >= moment.bytes / 5:
            yield mask_finding(path, total(blocks))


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


def copied_views(moment: Moment) -> Iterator[Finding]:
    copies = (block for block in moment.around if is_copied_view(block.event.allocation))
    for line, blocks in grouped(copies, lambda block: block.place.line).items():
        if (size := total(moment.live(blocks))) >= moment.bytes / 5:
            saving = moment.saving(shrunk(blocks, 0))
            yield copy_finding(path_of(line), blocks[0].event.allocation, size, saving)


def is_copied_view(allocation: Allocation) -> bool:
    return allocation.copies_repeats and _called(allocation) in _RESHAPING


def _called(allocation: Allocation) -> str:
    return allocation.operators[0].removeprefix("aten::")


def copy_finding(path: str, copy: Allocation, size: int, saving: int) -> Finding:
    return Finding(
        "copied-view",
        path,
        f"{_called(copy)}() copies a view that shows its elements several times, as expand() and "
        f"unfold() give. The view is free, and the copy takes {format_size(size)}.",
        "Compute on the view as it is, and let operators broadcast or reduce over its axes. "
        "Otherwise reshape one slice at a time.",
        saving,
    )


def large_temporaries(moment: Moment) -> Iterator[Finding]:
    """Find statements that hold several like-sized results at once.

    What a module or an optimizer allocates is not the line's.
    """
    own = (
        block
        for block in moment.blocks
        if (block.end or moment.ran_out) and block.role in MADE_BY_THE_STEP
        if not (block.place.is_in_optimizer or (block.place.call and block.place.call.is_module))
    )
    blamed: set[str] = set()
    for blocks in grouped(own, lambda block: block.place.visit).values():
        largest = max(block.size for block in blocks)
        large = [block for block in blocks if block.size * 2 >= largest]
        operators = {block.event.allocation.operator: block.event.is_backward for block in large}
        # Even a lean line has a few gradients in flight, so those count half.
        weight = len(operators) - sum(operators.values()) / 2
        is_heavy = weight >= SEVERAL and total(large) >= moment.bytes * 0.4
        if is_heavy and (path := path_of(large[0].place.line)) not in blamed:
            blamed.add(path)
            yield Finding(
                "large-temporary",
                path,
                f"It holds {len(large):,} short-lived tensors of up to {format_size(largest)} at "
                f"once, which is {total(large) / moment.bytes:.0%} of the peak.",
                "Use a fused or in-place form, let constants broadcast, or work through the batch "
                "in chunks.",
                total(large) - largest,
            )
