"""Who is watching Ray's submissions, and whose policy a trainable falls under.

The state here is the process's, not a thread's, because libraries call Tune from threads of their
own. Ray stays hooked while there is a guard, and for good once something has been probed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.capture.wrappers import MARK, call_method, is_class, layers
from closure_probe.cluster import hooks
from closure_probe.report import Report
from closure_probe.submission.decision import Review
from closure_probe.submission.settings import Policy, is_off


@dataclasses.dataclass(frozen=True, eq=False)
class _Watch:
    policy: Policy | None
    listener: Callable[[Report], None]
    thread: int = dataclasses.field(default_factory=threading.get_ident)


_lock = threading.RLock()
_watches: list[_Watch] = []
_hooks = contextlib.ExitStack()
_hook_users = 0


@contextlib.contextmanager
def watched(policy: Policy | None, listener: Callable[[Report], None]) -> Iterator[None]:
    """Apply `policy` to every submission during the block, and send its report to `listener`.

    Without a policy, submissions are only measured.
    """
    if policy and is_off():
        yield
        return
    if importlib.util.find_spec("ray") is None:
        raise ImportError("Guarding needs Ray. Install it with: pip install 'closure-probe[ray]'")
    watch = _Watch(policy, listener)
    _hook_ray()
    _watches.append(watch)
    try:
        yield
    finally:
        _watches.remove(watch)
        _unhook_ray()


def mark(trainable: Any, policy: Policy) -> None:
    """Apply `policy` whenever `trainable` is submitted. Plain values survive Tune's registry."""
    assign = setattr if is_class(trainable) else object.__setattr__
    assign(trainable, MARK, dataclasses.astuple(policy))
    if not is_off():
        _hook_ray_for_good()


@functools.cache
def _hook_ray_for_good() -> None:
    _hook_ray()


def _hook_ray() -> None:
    global _hook_users
    with _lock:
        if not _hook_users:
            _hooks.enter_context(hooks.installed(_review_for))
        _hook_users += 1


def _unhook_ray() -> None:
    global _hook_users
    with _lock:
        _hook_users -= 1
        if not _hook_users:
            _hooks.close()


def _review_for(trainable: Any) -> Review | None:
    """The trainable's own probe decides. Failing that the innermost guard does."""
    everyones = _watches.copy()
    watches = [w for w in everyones if w.thread == threading.get_ident()] or everyones
    guards = (watch.policy for watch in reversed(watches) if watch.policy)
    policy = None if is_off() else _probed_policy(trainable) or next(guards, None)
    listeners = [watch.listener for watch in watches if policy or not watch.policy]
    return Review(policy, listeners) if policy or listeners else None


def _probed_policy(trainable: Any) -> Policy | None:
    for holder in _mark_holders(trainable):
        if type(settings := inspect.getattr_static(holder, MARK, None)) is tuple:
            return Policy(*settings)
    return None


def _mark_holders(trainable: Any) -> Iterator[Any]:
    """Where a probe of `trainable` could be, from the outside in."""
    stack = layers(trainable)
    yield from stack
    yield call_method(stack[-1])
    yield from (layer.__self__ for layer in stack if type(layer) is types.MethodType)
    if is_class(stack[-1]):
        members = (member for base in stack[-1].__mro__ for member in vars(base).values())
        yield from (member for member in members if type(member) is types.FunctionType)
