"""Objects that stand for something outside the process, and so are no plain data."""

from __future__ import annotations

import io
import sys

from closure_probe.capture.objects.importable import package_of
from closure_probe.compat.classes import is_a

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
