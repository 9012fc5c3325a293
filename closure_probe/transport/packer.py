"""Pack a skeleton's gaps without copying the memory of their tensors and arrays."""

from __future__ import annotations

import collections
import io
import operator
import sys
from collections.abc import Callable, Hashable, Mapping
from pickle import PickleBuffer
from typing import Any, NamedTuple

from closure_probe.capture.objects import arrays, polars_frames
from closure_probe.capture.objects.pickling import buffer_over
from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.reducer import is_copied_array
from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.capture.sizing.skeleton import (
    TINY_BYTES,
    Skeleton,
    SkeletonMaker,
    gaps_for_ray,
)
from closure_probe.compat import torch_storages, torch_tensors
from closure_probe.compat.names import is_a, loaded_class
from closure_probe.compat.picklers import PROTOCOL, new_pickler, plain_pickler
from closure_probe.shipping import Deferred
from closure_probe.transport.views import StorageView, number_copies, pooled, without_repeats
from closure_probe.worker.mapper import address_of
from closure_probe.worker.parcel import SMALL_BYTES, Parcel, Slot

_BUFFER_CLASSES = ("numpy.ndarray", "pyarrow.Buffer")
_FEW_VIEWS, _MOST_COPIED_BYTES = 8, 2**30


def pack(obj: object, *, pools_small: bool = False) -> Parcel:
    """Pickle `obj` and pack it, without measuring it in between."""
    maker, record = SkeletonMaker(gaps_for_ray(shares_small=pools_small)), Reductions()
    return pack_skeleton(maker.make(obj, record), record, pools_small=pools_small)


@collector.paused()
def pack_skeleton(
    skeleton: Skeleton,
    record: Reductions,
    *,
    named: Mapping[int, tuple[object, str]] | None = None,
    prelude: object = None,
    wrapper: object = None,
    pools_small: bool = False,
) -> Parcel:
    """The parcel that loads as the root of `skeleton`, which was made under `record`.

    Its blobs are the objects' own memory, so store the parcel before that changes.

    Args:
        named: By `id`, the objects that an error in loading can name, each with its path.
        prelude: Is loaded first, for what its loading does.
        wrapper: Holds the root, and nothing that the root holds. The parcel loads as this instead.
        pools_small: Let workers map small tensors and arrays too, at the price of one copy here.
    """
    smallest_array = TINY_BYTES if pools_small else SMALL_BYTES
    holes = _Holes(record, smallest_array, _rnn_weights(skeleton, record))
    plain, gaps = plain_pickler(), io.BytesIO()

    def override(obj: object) -> Any:
        is_customised = type(obj) in plain.dispatch_table
        return (not is_customised and holes.reduce(obj)) or plain.reducer_override(obj)

    with record.reopened():
        new_pickler(gaps.write, override, holes.is_in_band).dump((prelude, skeleton.gaps))
    slots, blobs = without_repeats(holes.slots(), holes.blobs)
    if pools_small:
        slots, blobs = pooled(slots, blobs)
    landmarks, outer = skeleton.landmarks(named or {}), _around(skeleton.root, wrapper)
    return Parcel(
        skeleton.to_bytes(), landmarks, buffer_over(gaps.getbuffer()), slots, blobs, outer
    )


def _around(root: object, wrapper: object) -> bytes | None:
    """The pickle of `wrapper`, in which `root` is the only gap."""
    if wrapper is None or wrapper is root:
        return None
    gap, plain, file = PickleBuffer(bytearray()), plain_pickler(), io.BytesIO()

    def override(obj: object) -> Any:
        return (operator.getitem, ((gap,), 0)) if obj is root else plain.reducer_override(obj)

    new_pickler(file.write, override, lambda buffer: buffer is not gap).dump(wrapper)
    return file.getvalue()


def _rnn_weights(skeleton: Skeleton, record: Reductions) -> dict[int, int]:
    """The `id` of each RNN, by that of each of its weights.

    A weight that has attributes is no gap. The plain tensor in its reduction is.
    """
    rnns = {}
    for rnn in (obj for obj in skeleton.objects() if is_a(obj, "torch.nn.RNNBase")):
        for weight in torch_tensors.registered(rnn, "parameters"):
            is_wrapped = type(weight) is loaded_class("torch.nn.Parameter") and vars(weight)
            rnns[id(record.of(weight, {})[1][0] if is_wrapped else weight)] = id(rnn)
    return rnns


class _Hole(NamedTuple):
    slot: Slot
    extent: tuple[int, int] = (0, 0)
    """The bytes of the blob that a tensor reaches."""
    rnn: int | None = None
    """The `id` of the RNN whose weight it is."""


class _Holes:
    """Leaves a hole in the pickle for each piece of memory, and collects the pieces once each."""

    def __init__(self, record: Reductions, smallest_array: int, rnns: dict[int, int]) -> None:
        self._record, self._smallest_array, self._rnns = record, smallest_array, rnns
        self.blobs: list[PickleBuffer] = []
        self._blob_numbers: dict[Hashable, int] = {}
        self._offered: dict[int, _Hole] = {}
        self._written: list[_Hole] = []
        self._view_counts: collections.Counter[int] = collections.Counter()
        self._alive: list[object] = []  # ids and addresses are keys, so none may be reused

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """`obj`'s own reduction with a hole for its data, or None to leave it to pickle."""
        cls = type(obj)
        if cls is loaded_class("torch.Tensor"):
            return self._reduce_tensor(obj)
        if cls is loaded_class("torch.nn.Parameter"):
            return self._reduce_parameter(obj)
        if torch_tensors.is_storage(obj):
            return operator.getitem, ((self._offer(_Hole(self._storage_slot(obj))),), 0)
        if polars_frames.is_shareable(obj):
            return polars_frames.through_arrow(self._record.of(obj, {}))
        if any(cls is loaded_class(name) for name in _BUFFER_CLASSES):
            return self._reduce_buffer(obj) if _size(obj) >= self._smallest_array else None
        return None

    def is_in_band(self, buffer: PickleBuffer) -> bool:
        """Whether pickle is to write `buffer` itself, as it does all but our holes.

        Other classes may count on getting `bytes`.
        """
        hole = self._offered.pop(id(buffer), None)
        if hole is not None:
            self._written.append(hole)
        return hole is None

    def slots(self) -> list[Slot]:
        views = collections.defaultdict(list)
        for hole in self._written:
            views[hole.slot.blob].append(StorageView(*hole.extent, hole.rnn))
        copies = {blob: iter(number_copies(group)) for blob, group in views.items()}
        return [hole.slot._replace(copy=next(copies[hole.slot.blob])) for hole in self._written]

    def _reduce_parameter(self, parameter: Any) -> tuple[Any, ...]:
        reduced: tuple[Any, ...] = parameter.__reduce_ex__(PROTOCOL)
        data = reduced[1][0]
        if id(parameter) in self._rnns:
            self._rnns[id(data)] = self._rnns[id(parameter)]
        self._alive += data, parameter
        return reduced

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        function, args = tensor.__reduce_ex__(PROTOCOL)
        if not _is_view_of_storage(tensor, args):
            return function, args
        storage, offset, *others = args
        hole = _Hole(self._storage_slot(storage), _extent(tensor), self._rnns.get(id(tensor)))
        if self._is_one_too_many(hole.slot.blob) and hole.rnn is None:
            start, end = hole.extent if tensor.numel() else (0, 0)
            hole, offset = hole._replace(slot=hole.slot._replace(part=slice(start, end))), 0
        return function, (self._offer(hole), offset, *others)

    def _is_one_too_many(self, blob: int) -> bool:
        """Count a view of `blob`, and say whether it is to get only its own part of the storage.

        A whole copy for each of a large tensor's rows would fit in no memory. This starts far above
        what Ray accepts, so no program that works on plain Ray meets it.
        """
        self._view_counts[blob] += 1
        count = self._view_counts[blob]
        return count > _FEW_VIEWS and count * self.blobs[blob].raw().nbytes > _MOST_COPIED_BYTES

    def _storage_slot(self, storage: Any) -> Slot:
        raw = torch_storages.untyped(storage)
        self._alive.append(raw)
        key = (raw.device, torch_tensors.identity(raw))
        blob = self._blob(key, lambda: torch_storages.host_memory(raw))
        dtype = getattr(storage, "dtype", sys.modules["torch"].uint8)
        return Slot(blob, dtype=dtype, gpu=raw.device.index)

    def _reduce_buffer(self, obj: Any) -> tuple[Any, ...]:
        if is_copied_array(obj) and obj.dtype.isnative:
            order = "F" if obj.flags.fnc else "C"
            if arrays.is_expanded(obj):
                memory, offset = arrays.memory_behind(obj)
                hole = self._buffer_hole(memory, readonly=False)
                view = Deferred(type(obj), obj.shape, obj.dtype, hole, offset, obj.strides)
                return operator.methodcaller("copy", order), (view,)
            hole = self._buffer_hole(memoryview(obj.ravel(order).view("u1")), readonly=False)
            return type(obj), (obj.shape, obj.dtype, hole, 0, None, order)
        function, (first, *others), *state = obj.__reduce_ex__(PROTOCOL)
        if type(first) is PickleBuffer:
            first = self._buffer_hole(first.raw(), readonly=first.raw().readonly)
        return function, (first, *others), *state

    def _buffer_hole(self, memory: memoryview, *, readonly: bool) -> PickleBuffer:
        blob = self._blob((address_of(memory), memory.nbytes), lambda: memory)
        return self._offer(_Hole(Slot(blob)), readonly=readonly)

    def _blob(self, key: Hashable, read: Callable[[], memoryview]) -> int:
        if key not in self._blob_numbers:
            self._blob_numbers[key] = len(self.blobs)
            self.blobs.append(buffer_over(read()))
        return self._blob_numbers[key]

    def _offer(self, hole: _Hole, *, readonly: bool = False) -> PickleBuffer:
        marker = PickleBuffer(b"" if readonly else bytearray())
        self._offered[id(marker)] = hole
        self._alive.append(marker)
        return marker


def _is_view_of_storage(tensor: Any, args: tuple[Any, ...]) -> bool:
    """Whether a tensor's reduction has `args` that begin: storage, offset, shape, strides."""
    if not (args and torch_tensors.is_storage(args[0])) or tensor.is_quantized:
        return False
    return bool(args[1:4] == (tensor.storage_offset(), tuple(tensor.shape), tensor.stride()))


def _size(buffer: Any) -> int:
    return int(buffer.nbytes if hasattr(buffer, "nbytes") else buffer.size)


def _extent(tensor: Any) -> tuple[int, int]:
    """The first byte of its storage that a tensor reaches, and the one after its last."""
    first, width = tensor.storage_offset(), tensor.element_size()
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel():
        return 0, sys.maxsize  # it can only be there to grow, and so must be alone
    return first * width, (first + reach + 1) * width
