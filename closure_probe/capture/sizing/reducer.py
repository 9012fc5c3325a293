"""How Ray's pickler would reduce an object, found without copying its data."""

from __future__ import annotations

import copyreg
import io
import itertools
import mmap
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.objects.pickling import PROTOCOL, buffer_over
from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.changes import Changes, plain_reduction
from closure_probe.compat import ray_core, ray_tensors, ray_tune, torch_tensors
from closure_probe.compat.classes import loaded_class
from closure_probe.compat.picklers import pickler_class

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
        self._pickler = pickler_class()(io.BytesIO(), PROTOCOL)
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
    pickler = OverridablePickler(io.BytesIO(), PROTOCOL)
    vars(pickler)["reducer_override"] = lambda part: name if part is obj else NotImplemented
    pickler.dump(obj)


class OverridablePickler(pickle.Pickler):
    """The C pickler, subclassed so that each instance can be given its own `reducer_override`."""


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
