"""Findings, from the blocks that were live at the peak. Each kind is one function."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from closure_probe.sizes import format_size
from closure_probe.step.ledger import Block
from closure_probe.step.places import Call, shown_name, statement_at
from closure_probe.tree import Finding

_SEVERAL = 3


class Moment(NamedTuple):
    """The peak, or the moment when memory ran out."""

    blocks: Sequence[Block]
    time_ns: int
    ran_out: bool

    @property
    def bytes(self) -> int:
        return _total(self.blocks)


def diagnose(moment: Moment) -> list[Finding]:
    """The findings at a moment, largest saving first.

    A line gets only its first, which is the most specific.
    """
    by_path: dict[str, Finding] = {}
    for find in (_mask_indexing, _retained_graphs, _large_temporaries):
        for finding in sorted(find(moment), key=lambda finding: -finding.saves_bytes):
            by_path.setdefault(finding.path, finding)
    return sorted(by_path.values(), key=lambda finding: -finding.saves_bytes)


def _total(blocks: Sequence[Block]) -> int:
    return sum(block.size for block in blocks)


def _path(filename: str, lineno: int) -> str:
    return f"{shown_name(filename)}:{statement_at(filename, lineno)}"


def _mask_indexing(moment: Moment) -> Iterator[Finding]:
    indices: collections.Counter[str] = collections.Counter()
    for block in moment.blocks:
        if is_mask_index(block.event.allocation.operators):
            indices[_path(*block.event.place.line)] += block.size
    for path, size in indices.items():
        if size >= moment.bytes / 5:
            yield mask_finding(path, size)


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


def _retained_graphs(moment: Moment) -> Iterator[Finding]:
    """Find repeated calls whose graphs are alive, and not waiting for one backward pass."""
    held: collections.Counter[Call] = collections.Counter()
    for block in moment.blocks:
        inner = block.event.place.call
        call = inner and (inner.outermost or inner)
        if (
            call
            and not block.event.is_backward
            and block.event.allocation.address not in call.outputs
        ):
            held[call] += block.size
    repeats = collections.defaultdict(list)
    for call in held:
        repeats[_path(*call.site.line), call.callee].append(call)

    saved: collections.Counter[str] = collections.Counter()
    counts: collections.Counter[str] = collections.Counter()
    for (path, _), calls in repeats.items():
        latest = max(call.start_ns for call in calls)
        idle = [
            call
            for call in calls
            if call.start_ns < latest
            and call.holds_graph_at(moment.time_ns)
            and (call.backward_ns or 0) < latest
        ]
        if len(idle) + 1 >= _SEVERAL:
            saved[path] += sum(held[call] for call in idle)
            counts[path] = max(counts[path], len(idle))
    for path, size in saved.items():
        if size >= moment.bytes / 4:
            yield Finding(
                "retained-graph",
                path,
                f"The results of {counts[path]:,} earlier calls still hold their graphs, and with "
                f"them {format_size(size)}.",
                "Keep result.detach() or result.item() in place of a result that no later "
                "backward() needs, and evaluate under torch.no_grad().",
                size,
            )


def _large_temporaries(moment: Moment) -> Iterator[Finding]:
    """Find statements that hold several like-sized results at once.

    What a module allocates is not the line's.
    """
    visits = collections.defaultdict(list)
    for block in moment.blocks:
        call = block.event.place.call
        is_own = not (call and call.is_module)
        if is_own and (block.is_freed or moment.ran_out):
            visits[block.event.place.visit].append(block)
    for blocks in visits.values():
        largest = max(block.size for block in blocks)
        large = [block for block in blocks if block.size * 2 >= largest]
        operators = {block.event.allocation.operator: block.event.is_backward for block in large}
        # Even a lean line has a few gradients in flight, so those count half.
        weight = len(operators) - sum(operators.values()) / 2
        if weight >= _SEVERAL and _total(large) >= moment.bytes * 0.4:
            yield Finding(
                "large-temporary",
                _path(*large[0].event.place.line),
                f"It holds {len(large):,} short-lived tensors of up to {format_size(largest)} at "
                f"once, which is {_total(large) / moment.bytes:.0%} of the peak.",
                "Use a fused or in-place form, let constants broadcast, or work through the batch "
                "in chunks.",
                _total(large) - largest,
            )
