"""Locks, events, modules, streams and cached functions, and what pickle would load wrongly."""

from __future__ import annotations

import functools
import io
import itertools
import re
import sys
import threading
import traceback
import types
from typing import Any

from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.capture.objects.pickling import is_pickling_error, pickles_its_own_way
from closure_probe.capture.sizing import loading, reductions
from closure_probe.capture.sizing.graph import Graph
from closure_probe.compat import python_internals
from closure_probe.compat.names import by_loaded_class
from closure_probe.compat.picklers import PROTOCOL
from closure_probe.display import counted
from closure_probe.repair.rebuilders import open_files, torch_objects
from closure_probe.repair.rebuilders.rule import Rule
from closure_probe.worker import rebuilding

HELD = "it is held, and nothing in the worker would release it"


def is_held(lock: Any) -> bool:
    return not repr(lock).startswith("<unlocked")  # before Python 3.14 an RLock has no `locked`


def _if_awaited(condition: Any) -> str | None:
    has_waiters = not re.search(r", 0\)>$", threading.Condition.__repr__(condition))
    return "a thread waits on it, and no worker could wake that thread" if has_waiters else None


def _if_at_zero(semaphore: Any, graph: Graph) -> str | None:
    is_at_zero = python_internals.is_at_zero(semaphore)
    return "is at zero, and your threads cannot release it" if is_at_zero else None


def _if_filled(cached: Any, graph: Graph) -> str | None:
    if size := cached.cache_info().currsize:
        return f"starts with an empty cache, where yours has {counted(size, 'result')}"
    return None


def _pickles_plainly(obj: object) -> bool:
    return not pickles_its_own_way(type(obj))


def _is_wrapper(obj: Any) -> bool:
    return loading.has_plain_state(_own_reduction(obj))


def _own_reduction(obj: Any) -> Any:
    recorded = reductions.current_or_closed().of(obj, {})
    return obj.__reduce_ex__(PROTOCOL) if recorded is NotImplemented else recorded


def _fails_in_its_own_pickler(obj: Any) -> bool:
    """Whether its `__getstate__` hands its parts to another pickler, as a datapipe's does."""
    cls: Any = type(obj)
    if cls.__new__ is not object.__new__ or not cls.__dictoffset__:
        return False
    try:
        _own_reduction(obj)
    except Exception as error:
        frames = itertools.dropwhile(
            lambda frame: not frame.name.startswith(("__getstate__", "__reduce")),
            traceback.extract_tb(error.__traceback__),
        )
        return is_pickling_error(error) and any(".dump" in (frame.line or "") for frame in frames)
    return False


def _by_attributes(obj: Any) -> tuple[Any, ...]:
    state = vars(obj).copy(), rebuilding.slots_of(obj), (), ()
    return rebuilding.new_wrapper, (type(obj),), state


BY_ATTRIBUTES = Rule(
    first=_by_attributes,
    applies=_fails_in_its_own_pickler,
    difference=lambda obj, graph: (
        f"has its {type(obj).__name__} as it is here, without the work of that class's own "
        "pickling code"
    ),
    is_always_needed=True,
)
LOCK = Rule(rebuilding.reduce_lock, obstacle=lambda lock: HELD if is_held(lock) else None)
WRAPPER = Rule(
    rebuilding.reduce_wrapper,
    applies=_is_wrapper,
    first=lambda wrapper: rebuilding.reduce_wrapper(wrapper, _own_reduction(wrapper)),
    is_always_needed=True,
)
"""For an object whose `__getattr__` fails while it is being loaded."""

# With rebuilt locks a queue or a thread would pickle, and its copy would wait for ever.
_OF_THREADS = Rule(applies=_pickles_plainly, obstacle=lambda _: "it belongs to your threads")


def for_unnamed_classes() -> dict[type, Rule]:
    """The rules for classes that have no public name, or that are known only at run time."""
    cached = Rule(
        rebuilding.reduce_cached,
        applies=lambda cached: not goes_by_name(cached),
        difference=_if_filled,
        is_always_needed=True,
    )
    stream = Rule(rebuilding.reduce_stream, applies=rebuilding.reduce_stream)
    files = by_loaded_class(open_files.RULES)
    streams = {
        cls: stream._replace(otherwise=files.get(cls))
        for cls in map(type, rebuilding.streams().values())
    }
    if type(sys.stdin) is not io.TextIOWrapper:  # a copy of what stands in for it reads nothing
        streams[type(sys.stdin)] = stream._replace(is_always_needed=True)
    return {
        **streams,
        type(threading.Lock()): LOCK,
        type(threading.RLock()): LOCK,
        type(functools.cache(len)): cached,
    }


RULES: dict[str, Rule] = {
    "builtins.BaseException": Rule(
        rebuilding.reduce_exception, applies=loading.refuses_own_args, is_always_needed=True
    ),
    "concurrent.futures.Executor": _OF_THREADS,
    "concurrent.futures.Future": _OF_THREADS._replace(
        applies=lambda future: _pickles_plainly(future) and not future.done()
    ),
    "queue.Queue": _OF_THREADS,
    "threading.Barrier": _OF_THREADS,
    "threading.BoundedSemaphore": Rule(
        applies=_pickles_plainly,
        obstacle=lambda semaphore: HELD if python_internals.may_be_held(semaphore) else None,
    ),
    "threading.Condition": Rule(applies=_pickles_plainly, obstacle=_if_awaited),
    "threading.Event": Rule(rebuilding.reduce_event, applies=_pickles_plainly),
    "threading.Semaphore": Rule(difference=_if_at_zero),
    "threading.Thread": _OF_THREADS,
    # Cloudpickle knows only plain modules, and fails on the likes of `torch.backends.cudnn`.
    "types.ModuleType": Rule(
        rebuilding.reduce_module,
        applies=lambda module: type(module) is not types.ModuleType and _pickles_plainly(module),
        difference=torch_objects.if_flags_changed,
    ),
}
