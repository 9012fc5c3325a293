"""Gather small tensors and arrays in one blob, so that a worker can map them all at once.

Linux allows a process too few mappings to give each its own, and Ray stores many small buffers
slowly. Every piece gets bytes of its own in the pool, so no two can see each other's writes.
"""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any

from closure_probe.capture.sizing.skeleton import SMALL_BYTES, TINY_BYTES
from closure_probe.transport.worker.parcel import Slot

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
