"""Locks, events, modules, streams and cached functions, and what pickle would load wrongly."""

from __future__ import annotations

import functools
import importlib
import operator
import pickle
import pkgutil
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.capture.objects.pickling import PROTOCOL, pickles_its_own_way
from closure_probe.capture.sizing import loading
from closure_probe.compat import python_threads
from closure_probe.repair.deferred import Deferred

Rebuilder = Callable[[Any], tuple[Any, ...] | None]

_STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
_LOOKS, _PAUSE_SECONDS = 10, 0.002


def rebuild_lock(lock: Any) -> tuple[Any, ...] | None:
    """A new lock, unless this one is held.

    A busy thread holds one briefly, so we look a few times.
    """
    for _ in range(_LOOKS):
        if repr(lock).startswith("<unlocked"):  # before Python 3.14 an RLock has no `locked`
            is_plain = type(lock) is type(threading.Lock())
            return threading.Lock if is_plain else type(lock), ()
        time.sleep(_PAUSE_SECONDS)
    return None


def rebuild_event(event: threading.Event) -> tuple[Any, ...] | None:
    """A new event, which is set if this one is. The threads that wait for it stay behind."""
    if type(event) is not threading.Event:
        return None
    return threading.Event, (), event.is_set() or None, None, None, lambda new, _: new.set()


def rebuild_condition(condition: threading.Condition) -> tuple[Any, ...] | None:
    if type(condition) is not threading.Condition:
        return None
    return threading.Condition, (vars(condition)["acquire"].__self__,)  # its lock's method


def refuse_if_held(semaphore: threading.BoundedSemaphore) -> None:
    """Leave a semaphore behind if a thread holds it. Any other pickles once its lock is rebuilt."""
    if python_threads.may_be_held(semaphore):
        refuse(semaphore)


def refuse_if_pending(future: Any) -> None:
    if not future.done():
        refuse(future)


def refuse(obj: object) -> None:
    """Have `obj` left behind. With rebuilt locks a queue or thread would pickle, and then hang."""
    if not pickles_its_own_way(type(obj)):
        raise pickle.PicklingError("it belongs to this process's threads")


def rebuild_module(module: types.ModuleType) -> tuple[Any, ...] | None:
    """Import it in the worker.

    Cloudpickle fails on module subclasses like `torch.backends.cudnn`.
    """
    name = module.__name__
    if type(module) is types.ModuleType or pickles_its_own_way(type(module)):
        return None
    if sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    return (pkgutil.resolve_name, (name,)) if pkgutil.resolve_name(name) is module else None


def rebuild_stream(stream: object) -> tuple[Any, ...] | None:
    name = next((name for name, each in _streams().items() if each is stream), None)
    return (operator.attrgetter(name), (sys,)) if name else None


def rebuild_cached(cached: Any) -> tuple[Any, ...] | None:
    """The same function under an empty cache."""
    if goes_by_name(cached):
        return None
    cache = Deferred(functools.partial(functools.lru_cache, **cached.cache_parameters()))
    return cache, (cached.__wrapped__,), vars(cached).copy()


def rebuild_exception(error: BaseException) -> tuple[Any, ...] | None:
    if not loading.refuses_own_args(error):
        return None
    return functools.partial(type(error).__new__), (type(error), *error.args), vars(error).copy()


def rebuild_wrapper(wrapper: Any) -> tuple[Any, ...] | None:
    """Set the attributes directly, since `__getattr__` fails on a blank instance."""
    reduction: tuple[Any, ...] = wrapper.__reduce_ex__(PROTOCOL)
    if not loading.has_plain_state(reduction) or any(reduction[3:]):
        return None
    return *reduction, lambda obj, state: object.__getattribute__(obj, "__dict__").update(state)


def _streams() -> dict[str, Any]:
    streams = {name: stream for name in _STREAMS if (stream := getattr(sys, name)) is not None}
    buffers = {f"{n}.buffer": s.buffer for n, s in streams.items() if hasattr(s, "buffer")}
    return streams | buffers


def for_unnamed_classes() -> dict[type, Rebuilder]:
    """The rebuilders for classes that have no public name, or that are known only at run time."""
    return {
        **dict.fromkeys(map(type, _streams().values()), rebuild_stream),
        type(threading.Lock()): rebuild_lock,
        type(threading.RLock()): rebuild_lock,
        type(functools.cache(len)): rebuild_cached,
    }


REBUILDERS: dict[str, Rebuilder] = {
    "builtins.BaseException": rebuild_exception,
    "concurrent.futures.Executor": refuse,
    "concurrent.futures.Future": refuse_if_pending,
    "queue.Queue": refuse,
    "threading.Barrier": refuse,
    "threading.BoundedSemaphore": refuse_if_held,
    "threading.Condition": rebuild_condition,
    "threading.Event": rebuild_event,
    "threading.Thread": refuse,
    "types.ModuleType": rebuild_module,
}
