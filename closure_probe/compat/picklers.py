"""The pickler that Ray would use."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

_registry_lock = threading.RLock()


@functools.cache
def pickler_class() -> Any:
    """Ray's copy of cloudpickle, which has reducers of its own, or without Ray the original."""
    try:
        from ray.cloudpickle import Pickler
    except ImportError:
        from cloudpickle import Pickler
    return Pickler


@contextlib.contextmanager
def by_value(*modules: types.ModuleType) -> Iterator[None]:
    """Have that pickler write the code of `modules`, and not their names, during the block."""
    cloudpickle = sys.modules[pickler_class().__module__]
    with _registry_lock, contextlib.ExitStack() as stack:
        registered = cloudpickle.list_registry_pickle_by_value()
        for module in (each for each in modules if each.__name__ not in registered):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
