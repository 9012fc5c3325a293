"""Group the live blocks into like tensors, and say who holds each group."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from closure_probe.step.analysis import holders
from closure_probe.step.analysis.allocations import Block, total
from closure_probe.step.analysis.graphs import SEVERAL, KeptGraph
from closure_probe.step.analysis.snapshot import Moment
from closure_probe.step.recording.places import shown_name, source_at
from closure_probe.usage import Line, TensorUse, rolled_up

K = TypeVar("K", bound=Hashable)

MADE_BY_THE_STEP = ("activations", "temporaries", "other")

_MOST_GROUPS = 50


def grouped(blocks: Iterable[Block], key: Callable[[Block], K]) -> dict[K, list[Block]]:
    """Largest first."""
    groups = collections.defaultdict(list)
    for block in blocks:
        groups[key(block)].append(block)
    return dict(sorted(groups.items(), key=lambda pair: -total(pair[1])))


def by_maker(blocks: Iterable[Block]) -> Iterable[list[Block]]:
    return grouped(blocks, lambda block: block.maker).values()


def rounds(blocks: Iterable[Block]) -> int:
    """How many passes of a loop made `blocks`, going by a typical place among theirs."""
    by_place = grouped(blocks, lambda block: (block.maker, block.place.module))
    return statistics.median_low(len({b.place.round for b in each}) for each in by_place.values())


def container_of(blocks: Sequence[Block]) -> str:
    """The path that holds like blocks, or nothing.

    A census sees only some of them: the last of a long list, and those made by then.
    """
    seen = list({block.holder for block in blocks if block.holder})
    is_enough = len(seen) >= max(min(len(blocks), holders.SAMPLE) / 5, min(len(blocks), 2))
    return holders.common_holder(seen) if is_enough else ""


def is_in_graph(block: Block, graph: KeptGraph) -> bool:
    """Whether `block` may be one that the nodes of `graph` have saved, or one of its leaves."""
    if block.is_the_models:
        return False
    is_forwards = (block.place.line, block.place.module) in graph.places
    return (is_forwards and not block.event.is_backward) or block.maker in graph.leaf_makers


def largest(moment: Moment) -> tuple[TensorUse, ...]:
    groups = grouped(moment.blocks, lambda block: (block.maker, block.form, block.role))
    return tuple(_use(blocks, moment) for blocks in list(groups.values())[:_MOST_GROUPS])


def _use(blocks: list[Block], moment: Moment) -> TensorUse:
    first, size, passes = blocks[0], total(blocks), rounds(blocks)
    held_by = container_of(blocks)
    if passes >= SEVERAL and not held_by:
        held_by = next((g.holder for g in moment.kept_graphs if is_in_graph(first, g)), "")
    modules = {block.place.module for block in blocks}
    inner = (line_of(first.place.inner, size),) if first.place.inner else ()
    backward = size * first.event.is_backward
    is_pile = held_by and passes >= SEVERAL and first.role in MADE_BY_THE_STEP
    return TensorUse(
        bytes=size,
        count=len(blocks),
        shape=first.form.shape if first.form else None,
        dtype=first.form.dtype if first.form else "",
        operator=first.operator,
        line=line_of(first.place.line, size, backward, inner),
        module=rolled_up(first.place.module) if len(modules) > 1 else first.place.module,
        role=first.role,
        held_by=held_by,
        bytes_per_pass=size // passes if is_pile else 0,
    )


def line_of(
    line: tuple[str, int], size: int, backward: int = 0, inner: tuple[Line, ...] = ()
) -> Line:
    return Line(shown_name(line[0]), line[1], size, backward, source_at(*line), inner)
