"""Share the process's one profiling session with the user's own profilers.

Kineto has one session for all threads. Preparing a session cancels the one before it, and ending a
profiler while there is none crashes the process. A scheduled profiler prepares a whole step before
it starts, and torch has no function that tells of that.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_CALLS = ("_prepare_profiler", "_enable_profiler", "_disable_profiler")
NAMES = (
    *(f"torch.autograd.profiler:{name}" for name in _CALLS),
    "torch.autograd.profiler:KinetoStepTracker._step_dict",
)

lock = threading.RLock()
"""Held while any profiler prepares, starts or ends."""

_known: dict[type, tuple[int, list[weakref.ref[Any]]]] = {}


class Rivals:
    """The profilers that are started while we record, on any thread."""

    def __init__(self) -> None:
        self.is_open = False
        """Whether one has the session now."""
        self.took_session = False
        """Whether one has taken the session since we last prepared ours."""

    @contextlib.contextmanager
    def watched(self, give_way: Callable[[], bool]) -> Iterator[None]:
        """During the block, call `give_way` on any thread that is about to start a profiler.

        It returns whether it has ended a profiler of ours.
        """
        autograd = sys.modules["torch"].autograd
        module, disable = autograd.profiler, autograd._disable_profiler
        originals = {name: getattr(module, name) for name in _CALLS}

        def noting(name: str) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if name != "_disable_profiler":
                    give_way()
                with lock:
                    if name != "_enable_profiler":
                        self.is_open = name == "_prepare_profiler"
                        self.took_session |= self.is_open
                    try:
                        return originals[name](*args, **kwargs)
                    except RuntimeError as error:
                        if name != "_prepare_profiler" or "Can't disable" not in str(error):
                            raise
                    # To cancel our session, torch 2.11 ends a profiler on this thread. Give it one.
                    originals["_enable_profiler"](*args, **kwargs)
                    return originals[name](*args, **kwargs)

            return call

        vars(module).update({name: noting(name) for name in _CALLS})
        # Lightning first ends any profiler that is running.
        autograd._disable_profiler = lambda: None if give_way() else disable()
        try:
            yield
        finally:
            autograd._disable_profiler = disable
            vars(module).update(originals)


def is_any_warming_up() -> bool:
    """Whether a scheduled profiler has prepared its session, and has yet to end it."""
    torch = sys.modules["torch"]
    if not torch.autograd.profiler.KinetoStepTracker._step_dict:  # none has been made
        return False
    base = torch.profiler.profile
    for instance in (
        instance for cls in (base, *base.__subclasses__()) for instance in _instances(cls)
    ):
        inner = getattr(instance, "profiler", None)
        is_reused = inner and instance.acc_events and instance.current_action.name == "WARMUP"
        if inner and inner.entered and (inner.kineto_results is None or is_reused):
            return True
    return False


def _instances(cls: type) -> list[Any]:
    """Searching the heap is slow. Each instance refers to its class, so a new one shows there."""
    count, references = _known.get(cls, (0, []))
    if count != (now := sys.getrefcount(cls)) or any(
        reference() is None for reference in references
    ):
        references = [weakref.ref(obj) for obj in gc.get_referrers(cls) if type(obj) is cls]
        _known[cls] = now, references
    return [reference() for reference in references]


def reset_after_fork() -> None:
    global lock
    lock = threading.RLock()
