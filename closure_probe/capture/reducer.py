"""How Ray's pickler would reduce an object, found without copying its data."""

from __future__ import annotations

import functools
import io
import mmap
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from closure_probe.compat import ray_core, ray_tune, torch_tensors
from closure_probe.compat.picklers import pickler_class

PROTOCOL = 5

Reduction = tuple[Any, ...]
"""`(function, args, state, items, pairs, state_setter)`, with `items` and `pairs` as lists."""


def dump(
    base: Any,
    obj: object,
    file: Any,
    reduce: Callable[[Any], tuple[Any, ...] | None],
    buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None,
) -> None:
    """Pickle as the class `base` would, but ask `reduce` first about all except built-in data."""
    pickler = _asking_pickler_class(base)(file, PROTOCOL, buffer_callback)
    pickler.reduce = reduce
    pickler.dump(obj)


@functools.cache
def _asking_pickler_class(base: Any) -> Any:
    class AskingPickler(base):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            return self.reduce(obj) or super().reducer_override(obj)

    return AskingPickler


class Reducer:
    """Reduces objects in the order of precedence that the C pickler has."""

    def __init__(self) -> None:
        self._pickler = pickler_class()(io.BytesIO(), PROTOCOL)
        self._reducers = dict(self._pickler.dispatch_table)
        self._blank = memoryview(b"")

    def reduce(self, obj: Any) -> Reduction | str:
        """Return a reduction, or the name under which `obj` is imported. Raise as pickle would."""
        reduced = self._ask(obj)
        if isinstance(reduced, str):
            pickle.dumps(obj, PROTOCOL)  # raises unless that name leads back to `obj`
            return reduced
        if not (
            isinstance(reduced, tuple)
            and 2 <= len(reduced) <= 6
            and callable(reduced[0])
            and isinstance(reduced[1], tuple)
        ):
            raise pickle.PicklingError("__reduce__ must return a name, or (callable, args, ...)")
        function, args, state, items, pairs, setter = reduced + (None,) * (6 - len(reduced))
        items = None if items is None else list(items)
        pairs = None if pairs is None else list(pairs)
        return function, args, state, items, pairs, setter

    def _ask(self, obj: Any) -> Any:
        cls = type(obj)
        reduced = self._pickler.reducer_override(obj)
        if reduced is not NotImplemented:
            return reduced
        if cls in self._reducers:
            return self._reducers[cls](obj)
        if cls is types.FunctionType or issubclass(cls, type):
            return obj.__qualname__
        return self.without_data(obj) or obj.__reduce_ex__(PROTOCOL)

    def without_data(self, obj: Any) -> Reduction | None:
        """A reduction as long as `obj`'s own, where that one would copy data. Otherwise None."""
        if type(obj) in self._reducers:
            return None
        return (
            self._reduce_storage(obj)
            or self._reduce_copied_array(obj)
            or ray_tune.reduce_unflushed_registry(obj)
            or ray_core.reduce_client_stub(obj)
        )

    def _reduce_storage(self, obj: Any) -> Reduction | None:
        if not torch_tensors.is_storage(obj):
            return None
        return torch_tensors.storage_loader(), (self._zeros(torch_tensors.saved_length(obj)),)

    def _reduce_copied_array(self, obj: Any) -> Reduction | None:
        if not is_copied_array(obj):
            return None
        function, args, (version, *_) = sys.modules["numpy"].empty(0).__reduce__()
        state = (version, obj.shape, obj.dtype, bool(obj.flags.fnc), self._zeros(obj.nbytes))
        return function, args, state

    def _zeros(self, length: int) -> pickle.PickleBuffer:
        """Something that pickles like `bytes(length)`, on pages that are never touched."""
        if len(self._blank) < length:
            self._blank = memoryview(mmap.mmap(-1, length, access=mmap.ACCESS_READ))
        return pickle.PickleBuffer(self._blank[:length])


def is_copied_array(obj: Any) -> bool:
    """Whether `obj` is a plain array that NumPy would copy into `bytes` to pickle it."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(obj) is not numpy.ndarray:
        return False
    if obj.dtype.kind not in "biufcmMSU" or obj.nbytes < 2:
        return False
    by_stride = sorted(range(obj.ndim), key=lambda axis: -obj.strides[axis])
    return obj.dtype.kind in "mM" or not obj.transpose(by_stride).flags.c_contiguous
