"""Weigh the unsampled items of a graph, and find those that should have been opened.

The C pickler weighs each remainder in chunks. A chunk that is heavy, notable or unpicklable is a
*suspect*. Suspects are split and weighed again until single items are left, and those are opened.
So one huge item among a million small ones is named, though sampling missed it.
"""

from __future__ import annotations

import bisect
import itertools
import math
import pickle
import re
import sys
import types
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.capture.objects.importable import is_surely_found
from closure_probe.capture.objects.wrappers import is_class
from closure_probe.capture.sizing.counter import DryPickler, Omit, length_of
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.layout import Layout, Row
from closure_probe.capture.sizing.reducer import NOTHING, Reducer
from closure_probe.capture.sizing.sampling import ALLOWANCE, Sample, is_openable, notable_classes
from closure_probe.compat.names import is_a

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


# Weigh unsampled objects at the C pickler's speed, and learn which opened ones they refer to.
#
# The pickler's memo is filled with the opened objects beforehand, so each costs only a reference
# and is not followed. Pickle has no hook for such a reference. But it writes the number of the memo
# slot, and we choose those numbers: each ends in a byte pattern that a regular expression finds in
# the output. Random data imitates a reference to a given object about once in 10^12 bytes.

_NOTABLE_BUFFER_BYTES = 2**19
_WRAPPING_BYTES = 16  # PROTO, FRAME, EMPTY_LIST, MEMOIZE, MARK, APPENDS, STOP
_BUFFER_OPCODE_BYTES = 9

_FIRST_MARKED_SLOT = 0xF7 << 24
_MARKED_REFERENCE = re.compile(b"\xf7(?<=%b(...)\xf7)" % pickle.LONG_BINGET, re.DOTALL)
_SHORT_TEXT, _MANY_USES_OF_A_TEXT, _MANY_USES = 64, 32, 2000


@dataclass
class Weight:
    """What pickling one batch of objects has shown."""

    bytes: int = 0
    is_notable: bool = False
    """Whether the batch has something that must be opened, however little it weighs."""
    slots: set[Any] = field(default_factory=set)


class BatchWeigher:
    """Weighs one batch of objects after another. An object in several is charged to the first."""

    def __init__(
        self,
        reducer: Reducer,
        opened: Sequence[object],
        short_slots: Container[int] = (),
        omit: Omit | None = None,
        *,
        stops_at_notables: bool = True,
    ) -> None:
        """`short_slots` are the positions in `opened` to which a reference takes two bytes."""
        self._reading = reading = _Reading(reducer, omit)
        self._opened_count = len(opened)
        stop = reading.stops_at if stops_at_notables else omit
        self._pickler = DryPickler(reducer, reading.add_output, stop, reading.add_buffer)
        memo: dict[int, tuple[int, object]] = {id(NOTHING[0]): (0, NOTHING[0])}
        for position, obj in enumerate(opened):
            if not _is_common(obj):
                memo[id(obj)] = _FIRST_MARKED_SLOT + position, obj
            else:
                memo[id(obj)] = 0 if position in short_slots else 256, obj
        self._pickler.remember(memo)

    def weigh(self, batch: list[Any]) -> Weight:
        """Weigh the items of `batch`, and empty it, since the memo would keep it alive.

        Raises:
            RecursionError: The items are nested too deeply. Any other failure makes them notable.
        """
        weight = self._reading.weight = Weight(-_WRAPPING_BYTES)
        try:
            self._pickler.dump(batch)
        except RecursionError:
            raise
        except Exception:
            weight.is_notable = True
        batch.clear()
        weight.bytes = max(weight.bytes, 0)
        return weight

    def referred_to(self, weights: Iterable[Weight]) -> list[int]:
        """The positions in `opened` of the objects that those batches refer to, if not common."""
        slots = set().union(*(weight.slots for weight in weights))
        positions = (int.from_bytes(slot, "little") for slot in slots)
        return sorted(position for position in positions if position < self._opened_count)


class _Reading:
    """The pickler's callbacks, kept apart from `BatchWeigher` so that no cycle holds its memo."""

    def __init__(self, reducer: Reducer, omit: Omit | None) -> None:
        self.weight = Weight()
        self._reducer, self._omit = reducer, omit
        self._notable = notable_classes()
        self._importable: dict[str, bool] = {}

    def add_output(self, piece: Any) -> None:
        self.weight.bytes += (length := length_of(piece))
        if length < _NOTABLE_BUFFER_BYTES:
            self.weight.slots.update(_MARKED_REFERENCE.findall(piece))
        else:
            self.weight.is_notable = True

    def add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Count a buffer, and keep it out of the output."""
        length = memoryview(buffer).nbytes
        self.weight.bytes += length + _BUFFER_OPCODE_BYTES
        self.weight.is_notable |= length >= _NOTABLE_BUFFER_BYTES
        return False

    def stops_at(self, obj: Any) -> bool:
        """Whether to leave `obj` out, because it is omitted, or is notable and will be opened."""
        if issubclass(type(obj), self._notable) or self._may_be_unloadable(obj):
            self.weight.is_notable = True
            return True
        return bool(self._omit and self._omit(obj))

    def _may_be_unloadable(self, obj: Any) -> bool:
        if not (type(obj) is types.FunctionType or is_class(obj)):
            return False
        module = str(obj.__module__)
        if module not in self._importable:
            self._importable[module] = is_surely_found(module)
        return not self._importable[module] and self._reducer.override(obj) is NotImplemented


def _is_common(obj: Any) -> bool:
    """Whether `obj` is a class or the like, or built-in data that is in very wide use.

    References to those say nothing about what is shared, and there can be millions.
    """
    if type(obj) is str and len(obj) < _SHORT_TEXT:
        return sys.getrefcount(obj) > _MANY_USES_OF_A_TEXT
    if type(obj) in (str, bytes, tuple, list, dict):
        return sys.getrefcount(obj) > _MANY_USES
    return is_class(obj) or type(obj) is types.BuiltinFunctionType or is_a(obj, "numpy.dtype")
