"""A packed object, and how to unpack it.

A parcel has a *skeleton*, which is the object's pickle with a gap for each tensor and large array.
A second pickle has those tensors and arrays, with a hole for the data of each. The *blobs* of
memory fill the holes, and each hole has a `Slot` that says which blob.
"""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe.compat.torch_storages import growth_enabler, host_memory, storage_over, typed
from closure_probe.shipping import shipped
from closure_probe.worker.loader import Landmarks, load
from closure_probe.worker.mapper import PrivateMapper

SMALL_BYTES = 2**16
"""Smaller data is copied unless it is pooled. That costs little, and a process has few mappings."""
BUFFER_ALIGNMENT = 8
_STORAGE_ALIGNMENT = 64  # as from torch's own allocator; some kernels round differently with less


class Slot(NamedTuple):
    """A hole, to be filled with a private copy of a blob."""

    blob: int
    copy: int = 0
    """Slots with the same blob and the same number here are views of one storage."""
    dtype: Any = None
    """The dtype of the torch storage to make. None asks for a plain buffer."""
    gpu: int | None = None
    part: slice | None = None
    """The bytes of the blob to take, if not all."""
    is_pooled: bool = False
    """Whether the blob is a pool, of which no two storages or arrays take the same bytes."""


class Parcel(NamedTuple):
    """Calling it rebuilds the object.

    Its blobs are pickled out of band, so Ray puts them in the store where a worker can map them.
    Ray's libraries may load it and pickle it again on its way, and it stays packed.
    """

    skeleton: Any
    landmarks: Landmarks
    gaps: Any
    """A pickle of the skeleton's gaps, with one out-of-band buffer for each slot."""
    slots: list[Slot]
    blobs: list[Any]
    wrapper: bytes | None
    """The pickle of an object around the root, whose only gap is that root."""
    is_mapped: bool = False
    """Whether a worker is to share the blobs with the store, and not copy them."""
    if_no_gpu: str = "No GPU is here for its CUDA tensors."
    refs: Sequence[Any] = ()
    """The `ObjectRef`s inside, which Ray has to see in order to keep them."""

    def __call__(self) -> Any:
        if self.gpus and not _torch().cuda.device_count():
            raise RuntimeError(self.if_no_gpu)
        return self.open(_store_holders() if self.is_mapped else ())

    def __deepcopy__(self, memo: object) -> Parcel:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        skeleton, landmarks, gaps, slots, blobs, *rest = self
        buffers = [*map(pickle.PickleBuffer, (skeleton, gaps, *blobs))]
        return _unpickled, (buffers, landmarks, [*map(tuple, slots)], *rest)

    @property
    def nbytes(self) -> int:
        return sum(memoryview(part).nbytes for part in (self.skeleton, self.gaps, *self.blobs))

    @property
    def gpus(self) -> set[int]:
        return {slot.gpu for slot in self.slots if slot.gpu is not None}

    def gpu_bytes(self) -> tuple[int, int]:
        """The bytes that came from GPUs, and what they take once each view has its own copy."""
        on_gpus = [slot for slot in self.slots if slot.gpu is not None]
        blobs = {slot.blob: memoryview(self.blobs[slot.blob]).nbytes for slot in on_gpus}
        copies = {
            (s.blob, s.copy): len(range(blobs[s.blob])[s.part or slice(None)]) for s in on_gpus
        }
        return sum(blobs.values()), sum(copies.values())

    def open(self, share_with: Sequence[int] = ()) -> Any:
        """Rebuild the object. Nothing that is done to it can reach the blobs.

        Args:
            share_with: The processes that may have the file behind the blobs open. Where one has,
                large blobs are mapped copy-on-write. All others are copied.
        """
        with PrivateMapper(share_with) as mapper:
            _, gaps = pickle.loads(self.gaps, buffers=self._fill(mapper))
        root = load(self.skeleton, gaps, self.landmarks)
        return pickle.loads(self.wrapper, buffers=[root]) if self.wrapper else root

    def _fill(self, mapper: PrivateMapper) -> Iterator[Any]:
        """Yield the memory for each slot.

        Pickle takes any object for an out-of-band buffer, so a storage can be one.
        """
        gpus = self.gpus
        placement = place(gpus, _torch().cuda.device_count()) if gpus else {}
        storages: dict[tuple[int, int], Any] = {}
        blobs = [memoryview(blob).cast("B") for blob in self.blobs]
        memory = _Memory(mapper, blobs[-1] if any(s.is_pooled for s in self.slots) else None)
        for slot in self.slots:
            blob = blobs[slot.blob][slot.part or slice(None)]
            if slot.dtype is None:
                yield memory.buffer(slot, blob)
                continue
            if (slot.blob, slot.copy) not in storages:
                storage = memory.storage(slot, blob)
                if slot.gpu is not None:
                    device = f"cuda:{placement[slot.gpu]}"
                    storage = _torch().UntypedStorage(blob.nbytes, device=device).copy_(storage)
                storages[slot.blob, slot.copy] = storage
            yield typed(storages[slot.blob, slot.copy], slot.dtype)


@shipped
def _unpickled(buffers: list[Any], landmarks: Landmarks, slots: list[Any], *rest: Any) -> Parcel:
    skeleton, gaps, *blobs = buffers
    return Parcel(skeleton, landmarks, gaps, [Slot(*slot) for slot in slots], blobs, *rest)


def _store_holders() -> list[int]:
    """The processes that may have the object store's file open."""
    raylet = os.environ.get("RAY_RAYLET_PID", "")
    return [os.getpid(), int(raylet) if raylet.isdigit() else os.getppid()]


def place(gpus: Collection[int], available: int) -> dict[int, int]:
    """Map the packer's GPU numbers to this process's. They stay the same if all exist here."""
    if max(gpus) < available:
        return {gpu: gpu for gpu in gpus}
    return {gpu: rank % available for rank, gpu in enumerate(sorted(gpus))}


class _Memory:
    """Makes the private memory for a slot: a mapping of its blob where it can, or else a copy."""

    def __init__(self, mapper: PrivateMapper, pool: memoryview | None) -> None:
        self._mapper = mapper
        self._pool = None if pool is None else mapper.map(pool, _STORAGE_ALIGNMENT)
        self._growth_enabler = functools.cache(growth_enabler)

    def buffer(self, slot: Slot, blob: memoryview) -> memoryview | bytearray:
        return self._mapped(slot, blob, BUFFER_ALIGNMENT) or bytearray(blob)

    def storage(self, slot: Slot, blob: memoryview) -> Any:
        """A storage on the CPU. Like one that pickle has loaded, it can grow."""
        torch = _torch()
        if mapped := self._mapped(slot, blob, _STORAGE_ALIGNMENT):
            if enable_growth := self._growth_enabler():
                enable_growth(storage := storage_over(mapped))
                return storage
            self._mapper.note_copy(blob.nbytes, "a shared tensor could not grow in this torch")
        storage = torch.UntypedStorage(blob.nbytes)
        host_memory(storage)[:] = blob
        return storage

    def _mapped(self, slot: Slot, blob: memoryview, alignment: int) -> memoryview | None:
        if slot.is_pooled:
            return self._pool and self._pool[slot.part or slice(None)]
        return self._mapper.map(blob, alignment) if blob.nbytes >= SMALL_BYTES else None


def _torch() -> Any:
    import torch

    return torch


@shipped
def polars_frame(columns: list[tuple[str, list[Any], dict[str, bool]]]) -> Any:
    """A frame over Arrow arrays, given the name, the chunks and the flags of each column."""
    import polars
    import pyarrow

    def series(chunks: list[Any], flags: dict[str, bool]) -> Any:
        made = polars.from_arrow(pyarrow.chunked_array(chunks), rechunk=False)
        is_sorted = flags["SORTED_ASC"] or flags["SORTED_DESC"]
        return made.set_sorted(descending=flags["SORTED_DESC"]) if is_sorted else made

    # From a list of series, polars would give a new name to a column that is called "".
    return polars.DataFrame({name: series(chunks, flags) for name, chunks, flags in columns})
