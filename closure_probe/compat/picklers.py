"""The pickler that Ray would use."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.compat import ray_core

_registry_lock = threading.RLock()
_is_without_ray = contextvars.ContextVar("is_without_ray", default=False)


def pickler_class() -> Any:
    """Ray's copy of cloudpickle, which has reducers of its own, or without Ray the original."""
    if _is_without_ray.get():
        return importlib.import_module("cloudpickle").Pickler
    return _imported()[0]


@contextlib.contextmanager
def without_ray() -> Iterator[None]:
    """Use the original cloudpickle in this thread during the block, even if Ray is installed."""
    token = _is_without_ray.set(True)
    try:
        yield
    finally:
        _is_without_ray.reset(token)


def is_ray_in_use() -> bool:
    """Whether the program uses Ray. That it is imported does not say, since we import it too."""
    libraries = ("ray.tune", "ray.train", "ray.data", "ray.serve")
    script = vars(sys.modules["__main__"]).get("ray")
    is_imported = _imported()[1] or script is not None or any(map(sys.modules.get, libraries))
    return is_imported or ray_core.is_connected()


@functools.cache
def _imported() -> tuple[Any, bool]:
    """The pickler's class, and whether Ray was imported before we needed that."""
    had_ray = sys.modules.get("ray") is not None
    try:
        from ray.cloudpickle import Pickler
    except ImportError:
        from cloudpickle import Pickler
    return Pickler, had_ray


@contextlib.contextmanager
def by_value(*modules: types.ModuleType) -> Iterator[None]:
    """Have that pickler write the code of `modules`, and not their names, during the block."""
    cloudpickle = sys.modules[pickler_class().__module__]
    with _registry_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in (candidate for candidate in modules if candidate.__name__ not in registered):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
