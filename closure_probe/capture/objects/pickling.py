"""How a class takes part in being pickled, and what its instances hand over."""

from __future__ import annotations

import io
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from pickle import PickleBuffer
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.importable import package_of
from closure_probe.compat.names import is_a
from closure_probe.compat.picklers import PROTOCOL
from closure_probe.paths import Path

_REDUCTION, _STATE = paths.pickled(f".__reduce_ex__({PROTOCOL})"), paths.pickled(".__getstate__()")
_LONGEST_TUPLE, _LONGEST_DICT = 64, 10_000  # a longer state is one piece of data


class Part(NamedTuple):
    """One piece of a reduction."""

    place: Path
    """The way to it from the object, or to the dict that it is in."""
    key: tuple[int, str] | None
    """Its position and its name in that dict, or None if it is in no dict."""
    value: Any


def parts_of(cls: type, reduction: tuple[Any, ...]) -> Iterator[Part]:
    """The arguments and the state in the reduction of an instance of `cls`."""
    _, args, state, *_ = reduction
    if has_own_reducer(cls) or not issubclass(cls, (dict, list, tuple, set, frozenset)):
        for position, value in enumerate(args):
            if value is not cls:
                yield Part(_REDUCTION / paths.item(1) / paths.item(position), None, value)
    place = _STATE if _defines(cls, "__getstate__") else _REDUCTION / paths.item(2)
    if type(state) is tuple and 0 < len(state) <= _LONGEST_TUPLE:
        for position, item in enumerate(state):
            yield from _split(item, place / paths.item(position))
    else:
        yield from _split(state, place)


def _split(state: Any, place: Path) -> Iterator[Part]:
    is_short_dict = type(state) is dict and len(state) <= _LONGEST_DICT
    pairs = list(state.copy().items()) if is_short_dict else []  # another thread may add to it
    if is_short_dict and all(type(name) is str for name, _ in pairs):
        for position, (name, value) in enumerate(pairs):
            yield Part(place, (position, name), value)
    else:
        yield Part(place, None, state)


def has_own_reducer(cls: type) -> bool:
    return _defines(cls, "__reduce__") or _defines(cls, "__reduce_ex__")


def pickles_its_own_way(cls: type) -> bool:
    """Whether a class has Python code for being pickled."""
    return has_own_reducer(cls) or _defines(cls, "__getstate__")


def loads_its_own_way(cls: type) -> bool:
    """Whether loading an instance runs Python code that the class chose."""
    return has_own_reducer(cls) or _defines(cls, "__setstate__")


def _defines(cls: type, method: str) -> bool:
    return any(
        type(vars(base).get(method)) is types.FunctionType
        for base in cls.__mro__
        if base.__module__ != "collections"
    )


def buffer_over(memory: memoryview) -> PickleBuffer:
    """`PickleBuffer(memory)`, which is safe to leave in a cycle, as a kept traceback does.

    Older releases of Python crash if they collect a memoryview in the same pass as a buffer over it
    (CPython's issue 77894). So the view is held from outside for as long as the buffer lives. Do
    not keep the buffer's `raw()` for longer than the buffer.
    """
    buffer = PickleBuffer(memory)
    weakref.finalize(buffer, id, memory).atexit = False
    return buffer


# Objects that stand for something outside the process, and so are no plain data.

_OF_FILES = ("h5py.HLObject", "lmdb.Environment", "lmdb.Transaction", "sqlite3.Connection")
_OF_MULTIPROCESSING = tuple(
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "queues", "sharedctypes", "synchronize")
)


def is_open_file(obj: object) -> bool:
    is_stream = any(obj is stream for stream in (sys.stdin, sys.stdout, sys.stderr))
    is_file = issubclass(type(obj), io.IOBase) or any(is_a(obj, name) for name in _OF_FILES)
    return is_file and not is_stream


def works_only_here(obj: object) -> bool:
    """Whether `obj` steers a Spark or Dask cluster, and so is not to be made again in a worker."""
    return package_of(type(obj).__module__) in ("pyspark", "py4j", "distributed")


def _is_multiprocessings(code: object) -> bool:
    """Whether a class or reducer is for the locks, queues, pipes or memory of `multiprocessing`."""
    return getattr(code, "__module__", None) in _OF_MULTIPROCESSING


def needs_own_pickler(cls: type) -> bool:
    """Whether only the pickler of `multiprocessing`, or only Ray's, can send an instance."""
    reduction = sys.modules.get("multiprocessing.reduction")
    reducer = reduction and reduction.ForkingPickler(io.BytesIO()).dispatch_table.get(cls)
    return _is_multiprocessings(cls) or _is_multiprocessings(reducer) or _is_rays_handle(cls)


def _is_rays_handle(cls: type) -> bool:
    is_named_so = cls.__name__.endswith(("Ref", "Handle", "Application"))
    return is_named_so and package_of(cls.__module__) == "ray"


def is_pickling_error(error: BaseException) -> bool:
    """Whether it says that something cannot be pickled. Python has no one class for that."""
    text = error.args[0].lower() if error.args and type(error.args[0]) is str else ""
    return isinstance(error, pickle.PicklingError) or "pickl" in text or "local object" in text
