"""Weigh the unsampled items of a graph, and find those that should have been opened.

The C pickler weighs each remainder in chunks. A chunk that is heavy, notable or unpicklable is a
*suspect*. Suspects are split and weighed again until single items are left, and those are opened.
So one huge item among a million small ones is named, though sampling missed it.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from closure_probe.capture.sizing.batches import BatchWeigher, Weight
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.layout import Layout, Row
from closure_probe.capture.sizing.sampling import ALLOWANCE, Sample, is_openable

# An item is opened from 1% of the total. Chunks are kept well under that, so that one which reaches
# it is likely to hold such an item.
_HEAVY_SHARE, _LIGHTEST_HEAVY_BYTES = 0.01, 2**16
_CHUNK_SHARE, _LIGHTEST_CHUNK_BYTES = 0.0025, 2**14
_FIRST_CHUNK, _LONGEST_CHUNK = 16, 2**16
_SPLIT = 16
_SMALL_BYTES = 50_000


class Chunk(NamedTuple):
    """A stretch of one column of a row."""

    row: Row
    column: int
    start: int
    stop: int

    def split(self) -> Iterator[Chunk]:
        length = self.stop - self.start
        step = 1 if length <= 4 * _SPLIT else -(-length // _SPLIT)
        for start in range(self.start, self.stop, step):
            yield self._replace(start=start, stop=min(start + step, self.stop))


class Pass:
    """One pass of the C pickler over chunks. Each pass has its own `BatchWeigher`, and so memo."""

    def __init__(self, weigher: BatchWeigher, known_bytes: int) -> None:
        self.weigher = weigher
        self.total = known_bytes
        self._weighed: list[tuple[Chunk, int, bool]] = []
        self._picks: dict[Row, list[int]] = {}

    def weigh_row(self, row: Row) -> Iterator[Weight]:
        """Weigh a row in chunks. Each chunk's weight sets the length of the next."""
        for column in range(len(row.columns)):
            start, length = 0, _FIRST_CHUNK
            while start < row.length:
                weight = self.weigh(Chunk(row, column, start, min(start + length, row.length)))
                yield weight
                aim = max(self.total * _CHUNK_SHARE, _LIGHTEST_CHUNK_BYTES)
                start += length
                length = min(int(length * aim / (weight.bytes + 1)) + 1, length * 8, _LONGEST_CHUNK)

    def weigh(self, chunk: Chunk) -> Weight:
        """Weigh a chunk without its picks, which the walk has counted."""
        row, column, start, stop = chunk
        if row not in self._picks:
            self._picks[row] = sorted(row.picks)
        picks, items = self._picks[row], list(row.columns[column][start:stop])
        first, last = (bisect.bisect_left(picks, end) for end in (start, start + len(items)))
        for position in reversed(picks[first:last]):
            del items[position - start]
        weight = self.weigher.weigh(items)
        self.total += weight.bytes
        self._weighed.append((chunk, weight.bytes, weight.is_notable))
        return weight

    def suspects(self, heavy_bytes: float) -> list[Chunk]:
        """The chunks that may hold something heavy, notable or unpicklable."""
        return [chunk for chunk, size, notable in self._weighed if notable or size >= heavy_bytes]


class Weighing(NamedTuple):
    """What weighing the remainders has shown."""

    references: dict[int, list[int]]
    """For each remainder, the vertices that its items refer to."""
    suspects: list[Chunk]
    heavy_bytes: float


def weigh_remainders(graph: Graph, sample: Sample) -> Weighing:
    """Give each remainder its size. An object in several is charged to the first, as in pickle."""
    if not graph.remainders:
        return Weighing({}, [], 0)
    weigher = BatchWeigher(sample.reducer, graph.objects, graph.short_slots, sample.omit)
    this_pass, references = Pass(weigher, sum(graph.sizes)), {}
    for remainder in graph.remainders[::2]:
        rows = [*graph.objects[remainder].rows, Row(graph.objects[remainder].loose)]
        weights = [weight for row in rows for weight in this_pass.weigh_row(row)]
        graph.sizes[remainder] = sum(weight.bytes for weight in weights)
        references[remainder] = weigher.referred_to(weights)
    heavy_bytes = max(this_pass.total * _HEAVY_SHARE, _LIGHTEST_HEAVY_BYTES)
    return Weighing(references, this_pass.suspects(heavy_bytes), heavy_bytes)


def open_if_small(graph: Graph, sample: Sample) -> bool:
    """Open the objects that sampling left out, if they weigh little. Return True if so.

    That gives a small capture its full tree. Long rows stay sampled, since no report lists them.
    """
    loose = [item for remainder in graph.remainders for item in graph.objects[remainder].loose]
    is_small = (
        bool(loose)
        and sum(graph.sizes[remainder] for remainder in graph.remainders) <= _SMALL_BYTES
    )
    if is_small:
        sample.open(loose, math.inf)
    return is_small


def open_suspects(outcome: Weighing, sample: Sample) -> bool:
    """Narrow each suspect down to single items, and open those. Return whether there were any.

    What an item leaves unopened is weighed in turn, so this goes on down to the cause.
    """
    suspects, has_opened = outcome.suspects, False
    while suspects:
        singles = [chunk for chunk in suspects if chunk.stop - chunk.start == 1]
        has_opened |= bool(singles)
        known = len(sample.layouts)
        for row, _, position, _ in singles:
            row.pick(position)
        sample.open([item for row, _, at, _ in singles for item in row.picks[at]], ALLOWANCE / 4)
        layouts = list(sample.layouts.values())
        weigher = BatchWeigher(sample.reducer, [layout.obj for layout in layouts], omit=sample.omit)
        this_pass = Pass(weigher, 0)
        for chunk in suspects:
            if chunk.stop - chunk.start > 1:
                for part in chunk.split():
                    this_pass.weigh(part)
        for row in _unopened(layouts[known:], sample):
            list(this_pass.weigh_row(row))
        suspects = this_pass.suspects(outcome.heavy_bytes)
    return has_opened


def _unopened(layouts: Iterable[Layout], sample: Sample) -> Iterator[Row]:
    """The rows of all that `layouts` leave to the C pickler."""
    loose: list[Any] = []
    for layout in layouts:
        yield from layout.rows
        parts = itertools.chain(layout.before, layout.later_parts())
        loose += (part for part in parts if id(part) not in sample.layouts and is_openable(part))
    yield Row(loose)
