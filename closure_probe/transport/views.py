"""Arrange a parcel's blobs: which views share a copy, what is stored once, and what is pooled."""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any, NamedTuple

from closure_probe.capture.sizing.skeleton import TINY_BYTES
from closure_probe.worker.mapper import address_of
from closure_probe.worker.parcel import BUFFER_ALIGNMENT, SMALL_BYTES, Slot

# Decide which views of one storage may share a copy of it, and store overlapping arrays once.
#
# Pickle gives each tensor a storage of its own, and so do we: a view can be made to reach beyond
# its elements, and would then see its neighbours' writes. The one exception is an RNN's weights,
# which cuDNN needs in one buffer.


class StorageView(NamedTuple):
    start: int
    end: int
    """In bytes, from the start of the storage."""
    rnn: int | None = None
    """The `id` of the RNN, if the view is one of its weights."""


def number_copies(views: Sequence[StorageView]) -> list[int]:
    """Say which copy of the storage each view gets, by number.

    Each view has its own, except that weights of one RNN share a copy where they do not overlap.
    """
    copies = [0] * len(views)
    unused = itertools.count()
    open_ends: dict[int | None, list[tuple[int, int]]] = collections.defaultdict(list)
    for position in sorted(range(len(views)), key=lambda position: views[position].start):
        view = views[position]
        ends = open_ends[view.rnn]
        fits = view.rnn is not None and ends and ends[0][0] <= view.start
        copies[position] = heapq.heappop(ends)[1] if fits else next(unused)
        heapq.heappush(ends, (view.end, copies[position]))
    return copies


def without_repeats(slots: list[Slot], blobs: list[Any]) -> tuple[list[Slot], list[Any]]:
    """Drop each array's blob that lies inside another blob, and point its slots at that part."""
    arrays = {slot.blob for slot in slots} - {slot.blob for slot in slots if slot.dtype is not None}
    spans = sorted((address_of(blobs[n]), -blobs[n].raw().nbytes, n) for n in arrays)
    inside: dict[int, tuple[int, slice]] = {}
    outer, outer_start, outer_end = 0, 0, 0
    for start, negated_length, blob in spans:
        end = start - negated_length
        if end > outer_end:
            outer, outer_start, outer_end = blob, start, end
        elif (start - outer_start) % BUFFER_ALIGNMENT == 0:  # or trials could not share it
            inside[blob] = outer, slice(start - outer_start, end - outer_start)
    kept = [number for number in range(len(blobs)) if number not in inside]
    renumbered = {old: new for new, old in enumerate(kept)}
    places = (inside.get(slot.blob, (slot.blob, slot.part)) for slot in slots)
    moved = [
        slot._replace(blob=renumbered[blob], part=part, copy=slot.copy if slot.dtype else number)
        for number, (slot, (blob, part)) in enumerate(zip(slots, places, strict=True))
    ]
    return moved, [blobs[number] for number in kept]


# Gather small tensors and arrays in one blob, so that a worker can map them all at once.
#
# Linux allows a process too few mappings to give each its own, and Ray stores many small buffers
# slowly. Every piece gets bytes of its own in the pool, so no two can see each other's writes.

_ALIGNMENT = 64


def pooled(slots: list[Slot], blobs: list[Any]) -> tuple[list[Slot], list[Any]]:
    """Copy the memory of the small slots into a new last blob, and drop the blobs left unused."""
    places: dict[tuple[int, int], slice] = {}
    pieces, end = list[Any](), 0
    for slot in slots:
        piece = blobs[slot.blob].raw()[slot.part or slice(None)]
        is_small = TINY_BYTES <= piece.nbytes < SMALL_BYTES and slot.gpu is None
        if is_small and (slot.blob, slot.copy) not in places:
            places[slot.blob, slot.copy] = slice(end, end + piece.nbytes)
            padding = bytes(-piece.nbytes % _ALIGNMENT)
            pieces += piece, padding
            end += piece.nbytes + len(padding)
    if not places:
        return slots, blobs
    kept = sorted({slot.blob for slot in slots if (slot.blob, slot.copy) not in places})
    renumbered = {old: new for new, old in enumerate(kept)}

    def moved(slot: Slot) -> Slot:
        if place := places.get((slot.blob, slot.copy)):
            return Slot(len(kept), place.start, slot.dtype, part=place, is_pooled=True)
        return slot._replace(blob=renumbered[slot.blob])

    return [*map(moved, slots)], [*map(blobs.__getitem__, kept), PickleBuffer(b"".join(pieces))]
