"""How a pickler would reduce an object, found without copying its data."""

from __future__ import annotations

import copyreg
import io
import itertools
import mmap
import pickle
import socket
import sys
import types
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.pickling import buffer_over, needs_own_pickler
from closure_probe.capture.sizing import reductions
from closure_probe.compat import ray_core, ray_tensors, ray_tune, torch_tensors
from closure_probe.compat.names import is_a, loaded_class
from closure_probe.compat.picklers import PROTOCOL, new_pickler, plain_pickler

Reduction = tuple[Any, ...]
"""`(function, args, state, items, pairs, state_setter)`. The pairs are one flat list."""

NOTHING: Reduction = (tuple, (), None, None, None, None)
"""The reduction of an object that is left out."""


class Reducer:
    """Reduces objects in the order of precedence that the C pickler has."""

    protocol = PROTOCOL
    """What objects are told, as they are asked for their reductions."""

    def __init__(self, changes: Changes | None = None) -> None:
        self.changes = changes or Changes()
        self._pickler = plain_pickler()
        self.dispatch_table = dict(self._pickler.dispatch_table)
        self._record = reductions.current_or_closed()
        self._blank = memoryview(b"")

    def reduce(self, obj: Any) -> Reduction | str:
        """Return a reduction, or the name under which `obj` is imported. Raise as pickle would."""
        reduced = plain_reduction(obj, self.override, self.dispatch_table, self.protocol)
        if isinstance(reduced, str):
            _check_name(obj, reduced)
            return reduced
        if not (
            isinstance(reduced, tuple)
            and 2 <= len(reduced) <= 6
            and callable(reduced[0])
            and isinstance(reduced[1], tuple)
        ):
            raise pickle.PicklingError("__reduce__ must return a name, or (callable, args, ...)")
        function, args, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        if not all(part is None or isinstance(part, Iterator) for part in (items, pairs)):
            raise pickle.PicklingError("__reduce__ must return its items and pairs as iterators")
        items = None if items is None else list(items)
        pairs = None if pairs is None else list(itertools.chain.from_iterable(pairs))
        return function, args, state, items, pairs, setter

    def override(self, obj: Any) -> Any:
        """The `reducer_override` of a pickler that only measures."""
        return self.changes.reduce(obj, self._reduce_plainly) or self._override_plainly(obj)

    def _reduce_plainly(self, obj: Any) -> Any:
        return plain_reduction(obj, self._override_plainly, self.dispatch_table, PROTOCOL)

    def _override_plainly(self, obj: Any) -> Any:
        """Cloudpickle's `reducer_override`, with blanks for data, and with recorded reductions."""
        reduced = self._pickler.reducer_override(obj)
        if reduced is not NotImplemented:
            return reduced
        return self.blank_for(obj) or self._recorded(obj)

    def blank_for(self, obj: Any) -> Reduction | None:
        """A reduction as long as that of `obj`, which copies no data and cannot be loaded."""
        if registered := self.dispatch_table.get(type(obj)):
            return ray_tensors.reduce_without_data(obj, registered)
        return (
            self._reduce_storage(obj)
            or self._reduce_copied_array(obj)
            or ray_tune.reduce_unflushed_registry(obj)
            or ray_core.reduce_client_stub(obj)
        )

    def _recorded(self, obj: Any) -> Any:
        record = reductions.current() or self._record
        return record.of(obj, self.dispatch_table, self.protocol)

    def _reduce_storage(self, obj: Any) -> Reduction | None:
        if not torch_tensors.is_storage(obj):
            return None
        return torch_tensors.storage_loader(), (self._zeros(torch_tensors.saved_length(obj)),)

    def _reduce_copied_array(self, obj: Any) -> Reduction | None:
        if not is_copied_array(obj, self.protocol):
            return None
        function, args, (version, *_) = sys.modules["numpy"].empty(0).__reduce__()
        state = (version, obj.shape, obj.dtype, bool(obj.flags.fnc), self._zeros(obj.nbytes))
        return function, args, state

    def _zeros(self, length: int) -> pickle.PickleBuffer:
        """Something that pickles like `bytes(length)`, on pages that are never touched."""
        if len(self._blank) < length:
            self._blank = memoryview(mmap.mmap(-1, length, access=mmap.ACCESS_READ))
        return buffer_over(self._blank[:length])


class StandardReducer(Reducer):
    """Reduces as `pickle.dumps` does."""

    protocol = pickle.DEFAULT_PROTOCOL

    def __init__(self) -> None:
        self.changes = Changes()
        self.dispatch_table = dict(copyreg.dispatch_table)
        self._record = reductions.current_or_closed()
        self._blank = memoryview(b"")

    def override(self, obj: Any) -> Any:
        is_small_array = type(obj) is loaded_class("numpy.ndarray") and obj.nbytes < 2
        if is_small_array:
            return obj.__reduce_ex__(self.protocol)
        return self._reduce_storage(obj) or self._reduce_copied_array(obj) or self._recorded(obj)


def _check_name(obj: object, name: str) -> None:
    """Raise as pickle would, unless `name` leads back to `obj`. It does not ask `obj` again."""

    def by_name(part: object) -> Any:
        return name if part is obj else NotImplemented

    new_pickler(id, by_name, base=pickle.Pickler).dump(obj)


def is_ordinary(cls: type) -> bool:
    """Whether `Reducer.override` declines all instances of `cls` once it has declined one."""
    is_code = cls in (types.FunctionType, types.ModuleType) or issubclass(cls, type)
    if is_code or cls is loaded_class("numpy.ndarray"):
        return False
    return str(cls.__module__).partition(".")[0] not in ("torch", "ray")


def is_copied_array(obj: Any, protocol: int = PROTOCOL) -> bool:
    """Whether `obj` is a plain array that NumPy would copy into `bytes` to pickle it."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(obj) is not numpy.ndarray:
        return False
    if obj.dtype.kind not in "biufcmMSU" or obj.nbytes < 2:
        return False
    if protocol < 5:
        return True
    by_stride = sorted(range(obj.ndim), key=lambda axis: -obj.strides[axis])
    return obj.dtype.kind in "mM" or not obj.transpose(by_stride).flags.c_contiguous


# How `multiprocessing` would reduce an object, found without running its reducers.
#
# Those have effects: they move each tensor into shared memory, and duplicate each socket. So what
# travels as a handle gets a blank of about the handle's size here.

_HANDLE_BYTES = 160


class SpawnReducer(StandardReducer):
    def __init__(self) -> None:
        super().__init__()
        for cls, reduce in ForkingPickler(io.BytesIO()).dispatch_table.items():
            is_torchs = package_of(getattr(reduce, "__module__", "")) == "torch"
            if not (is_torchs or _is_handle(cls)):
                self.dispatch_table[cls] = reduce

    def override(self, obj: Any) -> Any:
        if is_a(obj, "torch.Tensor") and obj.requires_grad and not obj.is_leaf:
            raise RuntimeError("torch sends no tensor that is part of an autograd graph")
        if torch_tensors.is_storage(obj) or _is_handle(type(obj)):
            return bytes, (self._zeros(_HANDLE_BYTES),)
        return super().override(obj)


def _is_handle(cls: type) -> bool:
    return cls is socket.socket or needs_own_pickler(cls)


# The hook through which `repair` and `leave` alter a pickle, in measuring and in packing.

Reduce = Callable[[Any], Any]


class Changes:
    """How a pickle differs from the plain one. This base class changes nothing.

    No subclass may modify the objects that it is asked about.
    """

    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        """By `id`, what to write in place of a built-in container. Reducers never see those."""

    def concerns(self, cls: type) -> bool:
        """Whether `reduce` may change how an instance of `cls` is pickled."""
        return False

    def may_change(self, cls: type) -> bool:
        """The same for a pickle that is to be sent, which need not see all that measuring must."""
        return self.concerns(cls)

    def reduce(self, obj: Any, plainly: Reduce) -> tuple[Any, ...] | None:
        """The reduction to use for `obj`, or None to keep its own, which is `plainly(obj)`."""
        return None


def plain_reduction(
    obj: Any, override: Reduce, dispatch_table: Any, protocol: int = PROTOCOL
) -> Any:
    """Reduce `obj` as a pickler with that `reducer_override` and table would: a tuple or a name."""
    cls = type(obj)
    if (reduced := override(obj)) is not NotImplemented:
        return reduced
    if cls in dispatch_table:
        return dispatch_table[cls](obj)
    if cls is types.FunctionType or issubclass(cls, type):
        return obj.__qualname__
    return obj.__reduce_ex__(protocol)
