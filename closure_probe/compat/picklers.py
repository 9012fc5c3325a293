"""The pickler that Ray would use, and the one way in which we set up picklers of our own."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from closure_probe.compat import ray_core

PROTOCOL = 5

_registry_lock = threading.RLock()
_in_use: contextvars.ContextVar[Any] = contextvars.ContextVar("pickler", default=None)


def pickler_class() -> Any:
    """Ray's copy of cloudpickle, which has reducers of its own, or without Ray the original."""
    return _in_use.get() or _imported()[0]


def plain_pickler() -> Any:
    """An instance of that class, to ask how it would reduce an object."""
    return pickler_class()(io.BytesIO(), PROTOCOL)


def new_pickler(
    write: Callable[[Any], object],
    override: Callable[[Any], Any],
    is_in_band: Callable[[pickle.PickleBuffer], object] | None = None,
    *,
    twins: Mapping[int, object] | None = None,
    base: Any = None,
) -> Any:
    """A pickler that gives its output to `write`, piece by piece.

    Args:
        override: Its `reducer_override`. For what it has no answer to, it asks a `plain_pickler`.
        is_in_band: Its `buffer_callback`.
        twins: By `id`, what to write in place of built-in containers, which `override` never sees.
            A twin is written as a persistent id, and that runs Python for every object.
        base: Its class, if not `pickler_class()`.
    """
    cls = _overridable(base or pickler_class())
    if twins:
        twin_of = staticmethod(lambda obj: twins.get(id(obj)))
        cls = type("SwappingPickler", (cls,), {"persistent_id": twin_of})
    pickler = cls(types.SimpleNamespace(write=write), PROTOCOL, buffer_callback=is_in_band)
    vars(pickler)["reducer_override"] = override
    return pickler


@functools.cache
def _overridable(base: Any) -> Any:
    return type("OverridablePickler", (base,), {})


@contextlib.contextmanager
def using(cls: Any) -> Iterator[None]:
    """Have `pickler_class` return that cloudpickler, in this thread during the block."""
    token = _in_use.set(cls)
    try:
        yield
    finally:
        _in_use.reset(token)


def names_script_object(obj: object) -> bool:
    """Whether the pickler in use writes `obj` by its name in `__main__`. Only `portable`'s may."""
    by_name = getattr(_in_use.get(), "by_name", None)
    return by_name is not None and by_name(obj) is not None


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
def by_value(module: types.ModuleType) -> Iterator[None]:
    """Have Ray's pickler write the code of `module`, and not its name, during the block."""
    cloudpickle = sys.modules[pickler_class().__module__]
    with _registry_lock, contextlib.ExitStack() as stack:
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
