"""`probe`: settings for one trainable, whenever it is submitted."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from closure_probe.api.probed import Probed
from closure_probe.capture.objects.importable import is_found_by_name
from closure_probe.cluster import hooks
from closure_probe.cluster.forwarders import forwarder
from closure_probe.compat import ray_remote, ray_tune
from closure_probe.guards import session
from closure_probe.settings import OnOversize, Settings, is_off
from closure_probe.sizes import Size

T = TypeVar("T", bound=Callable[..., Any])

_BARE: Any = object()


@overload
def probe(
    trainable: T,
    /,
    *,
    budget: Size | None = ...,
    on_oversize: OnOversize | None = ...,
    copy_on_write: bool = ...,
    trace_memory: bool = ...,
    repair: bool = ...,
    leave: Iterable[str] = ...,
    share: bool = ...,
) -> T: ...


@overload
def probe(
    *,
    budget: Size | None = ...,
    on_oversize: OnOversize | None = ...,
    copy_on_write: bool = ...,
    trace_memory: bool = ...,
    repair: bool = ...,
    leave: Iterable[str] = ...,
    share: bool = ...,
) -> Callable[[T], T]: ...


def probe(
    trainable: Any = _BARE,
    /,
    *,
    budget: Size | None = None,
    on_oversize: OnOversize | None = None,
    copy_on_write: bool = True,
    trace_memory: bool = False,
    repair: bool = False,
    leave: Iterable[str] = (),
    share: bool = False,
) -> Any:
    """Measure a trainable, task or actor class whenever it is submitted, and act if it is large.

    Use it as a decorator, with or without arguments, or call it on an existing trainable. The
    arguments are those of `guard`, and they win over any guard around the submission.

    A class, or the result of `@ray.remote`, is marked and returned. Anything else gets a function
    that only calls it.
    """
    settings = Settings.parse(
        budget, on_oversize, copy_on_write, trace_memory, repair, leave, share
    )
    if trainable is _BARE:
        return functools.partial(_probed, settings)
    return _probed(settings, trainable)


def _probed(settings: Settings, trainable: Any) -> Any:
    if isinstance(trainable, staticmethod | classmethod):
        return type(trainable)(_probed(settings, trainable.__func__))
    is_class = isinstance(trainable, type)
    if not callable(trainable) or (is_class and trainable.__module__ == "builtins"):
        given = f"the class {trainable.__name__}" if is_class else f"a {type(trainable).__name__}"
        raise TypeError(
            f"probe takes a function, a method, a callable object or a Trainable class, not {given}"
            ". Settings go by keyword, as in probe(budget='10MB')."
        )
    is_remote = ray_remote.is_remote(trainable)
    marked = trainable if is_class or is_remote else _named_like(trainable, _front(trainable))
    session.mark(marked, settings)
    if not is_off():
        hooks.acquire(probe)  # never released: it may be submitted at any time
    return marked


def _front(trainable: Any) -> Any:
    """Something that only calls `trainable`, and that pickles wherever `trainable` does."""
    has_own_name = hasattr(trainable, "__qualname__") and type(trainable) not in (
        types.MethodType,
        Probed,
    )
    if has_own_name and not is_found_by_name(trainable):
        return forwarder(trainable)  # it is being decorated, so this will take its name
    return Probed(trainable)


def _named_like(trainable: Any, front: Any) -> Any:
    """Give `front` the name of `trainable`, so that pickling by that name still works."""
    unnamed = trainable.func if isinstance(trainable, functools.partial) else None
    front.__name__ = getattr(unnamed, "__name__", "DEFAULT")  # what Tune calls the nameless
    is_function = isinstance(trainable, types.FunctionType)
    functools.update_wrapper(front, trainable, updated=["__dict__"] if is_function else [])
    for name in ray_tune.TRAINABLE_MARKS:
        if hasattr(trainable, name):
            setattr(front, name, getattr(trainable, name))
    return front
