"""Pickle an object without copying the memory of its tensors and arrays."""

from __future__ import annotations

import collections
import functools
import io
import operator
import pickletools
import sys
from collections.abc import Callable, Hashable, Mapping
from pickle import PickleBuffer
from typing import Any, NamedTuple

from closure_probe.capture.objects import arrays, polars_frames
from closure_probe.capture.objects.pickling import PROTOCOL, buffer_over
from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.changes import Changes, plain_reduction
from closure_probe.capture.sizing.reducer import is_copied_array
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a, loaded_class
from closure_probe.repair.deferred import Deferred
from closure_probe.transport.pool import TINY_BYTES, pooled
from closure_probe.transport.views import View, number_copies, without_repeats
from closure_probe.transport.worker.loader import Landmarks
from closure_probe.transport.worker.mapper import address_of
from closure_probe.transport.worker.parcel import SMALL_BYTES, Parcel, Slot

Substitute = Callable[[Any], tuple[Any, ...] | None]
"""From an object to the reduction that is to take its place, or to None."""

_BUFFER_CLASSES = ("numpy.ndarray", "pyarrow.Buffer")
_FEW_VIEWS, _MOST_COPIED_BYTES = 8, 2**30


@collector.paused()
def pack(
    obj: object,
    pickler_class: Any,
    substitute: Substitute | None = None,
    changes: Changes | None = None,
    named: Mapping[int, tuple[object, str]] | None = None,
    *,
    pools_small: bool = False,
) -> Parcel:
    """Pickle `obj` as `pickler_class` would, into a skeleton and the blobs that it refers to.

    The blobs are the object's own memory, so store the parcel before that changes.

    Args:
        substitute: Is asked first about each object other than built-in data.
        changes: How else the pickle is to differ from the plain one.
        named: By `id`, the objects that an error in loading can name, each with its path.
        pools_small: Let workers map small tensors and arrays too, at the price of one copy here.
    """
    skeleton, changes, named = io.BytesIO(), changes or Changes(), named or {}
    holes = _Holes(set(pickler_class.dispatch_table), TINY_BYTES if pools_small else SMALL_BYTES)
    met: dict[int, tuple[object, str]] = {}

    def plainly(held: Any) -> Any:
        override = functools.partial(pickler_class.reducer_override, pickler)
        return plain_reduction(held, override, pickler_class.dispatch_table, PROTOCOL)

    def reduce(held: Any) -> tuple[Any, ...] | None:
        if id(held) in named:
            met[id(held)] = named[id(held)]
        own = substitute and substitute(held)
        return own or changes.reduce(held, plainly) or holes.reduce(held)

    pickler = changes.swapping(_asking(pickler_class))(skeleton, PROTOCOL, holes.is_in_band)
    pickler.reduce = reduce
    try:
        pickler.dump(obj)
        landmarks = _landmarks(pickler, skeleton, list(met.values()))
    finally:
        del pickler.reduce  # the cycle would keep all that was pickled alive
    slots, blobs = without_repeats(holes.slots(), holes.blobs)
    if pools_small:
        slots, blobs = pooled(slots, blobs)
    return Parcel(buffer_over(skeleton.getbuffer()), slots, blobs, landmarks)


def _landmarks(pickler: Any, file: io.BytesIO, named: list[tuple[object, str]]) -> Landmarks:
    """Map the memo slot of each named object to its path, so that an error in loading can name it.

    Copying the pickler's memo could take gigabytes. So the objects are pickled a second time, which
    writes only their slots.
    """
    end = file.tell()
    pickler.dump([obj for obj, _ in named])
    file.seek(end)
    slots = [arg for code, arg, _ in pickletools.genops(file) if code.name.endswith("BINGET")]
    file.truncate(end)
    return {slot: path for slot, (_, path) in zip(slots, named, strict=True) if slot is not None}


@functools.cache
def _asking(pickler_class: Any) -> Any:
    """A subclass that first asks its `reduce` about each object other than built-in data."""

    class AskingPickler(pickler_class):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            return self.reduce(obj) or super().reducer_override(obj)

    return AskingPickler


class _Hole(NamedTuple):
    slot: Slot
    extent: tuple[int, int] = (0, 0)
    """The bytes of the blob that a tensor reaches."""
    parameter: int | None = None
    """The `id` of the parameter whose data it is."""


class _Holes:
    """Leaves a hole in the pickle for each piece of memory, and collects the pieces once each."""

    def __init__(self, customised: set[type], smallest_array: int) -> None:
        """The pickler has reducers of its own for the `customised` classes."""
        self._smallest_array = smallest_array
        self.blobs: list[PickleBuffer] = []
        self._blob_numbers: dict[Hashable, int] = {}
        self._offered: dict[int, _Hole] = {}
        self._written: list[_Hole] = []
        self._customised = customised
        self._parameters: dict[int, int] = {}  # by the `id` of their data
        self._rnns: dict[int | None, int] = {}  # by the `id` of each of their weights
        self._view_counts: collections.Counter[int] = collections.Counter()
        self._alive: list[object] = []  # ids and addresses are keys, so none may be reused

    def reduce(self, obj: Any) -> tuple[Any, ...] | None:
        """`obj`'s own reduction with a hole for its data, or None to leave it to pickle."""
        cls = type(obj)
        if cls in self._customised:
            return None
        if cls is loaded_class("torch.Tensor"):
            return self._reduce_tensor(obj)
        if cls is loaded_class("torch.nn.Parameter"):
            return self._reduce_parameter(obj)
        if is_a(obj, "torch.nn.RNNBase"):
            weights = torch_tensors.registered(obj, "parameters")
            self._rnns.update(dict.fromkeys(map(id, weights), id(obj)))
        if torch_tensors.is_storage(obj):
            return operator.getitem, ((self._offer(_Hole(self._storage_slot(obj))),), 0)
        if (columns := polars_frames.as_arrow(obj)) is not None:
            return polars_frames.rebuilder(), (columns,)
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
            views[hole.slot.blob].append(View(*hole.extent, self._rnns.get(hole.parameter)))
        copies = {blob: iter(number_copies(group)) for blob, group in views.items()}
        return [hole.slot._replace(copy=next(copies[hole.slot.blob])) for hole in self._written]

    def _reduce_parameter(self, parameter: Any) -> tuple[Any, ...]:
        reduced: tuple[Any, ...] = parameter.__reduce_ex__(PROTOCOL)
        data = reduced[1][0]
        self._parameters[id(data)] = id(parameter)
        self._alive += data, parameter
        return reduced

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        function, args = tensor.__reduce_ex__(PROTOCOL)
        if not _is_view_of_storage(tensor, args):
            return function, args
        storage, offset, *others = args
        parameter = self._parameters.get(id(tensor))
        hole = _Hole(self._storage_slot(storage), _extent(tensor), parameter)
        if self._is_one_too_many(hole.slot.blob) and parameter not in self._rnns:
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
        raw = torch_tensors.untyped(storage)
        self._alive.append(raw)
        key = (raw.device, torch_tensors.identity(raw))
        blob = self._blob(key, lambda: torch_tensors.host_memory(raw))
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
