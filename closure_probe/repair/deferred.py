"""Objects that exist only in a pickle: each loads as the result of a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from importlib import resources
from typing import Any, NoReturn

from closure_probe.paths import Path
from closure_probe.repair import worker

_LOADING = (
    "(exec(source, scope := {{'__name__': 'closure_probe_{name}', '__source__': source, "
    "'__loading__': loading}}), scope['main'])[1]"
)
_WHY = (
    "cannot be used in a worker: closure_probe left it behind, because {}. "
    "{}, and assign it before this use."
)
_CREATE_IT = "Create it inside the code that runs there"

BY_REQUEST, UNPICKLABLE = "leave= names it", "it cannot be pickled"


class Deferred:
    """Loads as `function(*args)`.

    It has `__call__` only so that pickle accepts it as the function of another reduction.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction

    def __call__(self, *args: Any) -> NoReturn:
        raise TypeError("Only what this loads as can be called.")


def after(first: object, obj: object) -> Deferred:
    """Loads as `obj`, once `first` has been loaded."""
    return Deferred(operator.getitem, (first, obj), 1)


@functools.cache
def source_of(module: str) -> str:
    """The text of one of our modules that travel as text."""
    package, _, name = module.rpartition(".")
    return (resources.files(package) / f"{name}.py").read_text(encoding="ascii")


@functools.cache
def main_of(name: str) -> Deferred:
    """Loads as the `main` of a module in `worker`. The pickle has the source of that module."""
    source, loading = source_of(f"{worker.__name__}.{name}"), _LOADING.format(name=name)
    return Deferred(eval, loading, {"source": source, "loading": loading})


@functools.cache
def loaded_here(name: str) -> Any:
    """That `main`, as a worker has it. What it makes can be pickled with its source."""
    _, (loading, names) = main_of(name).reduction
    return eval(loading, names.copy())


def placeholder(path: Path, obj: object, reason: str) -> Deferred:
    """Loads as an object whose every use raises an error about `obj` at `path`."""
    is_asked = reason == BY_REQUEST
    remedy = "Take it out of leave=, or create it in the worker" if is_asked else _CREATE_IT
    label = f"{path} ({type(obj).__name__})"
    return Deferred(main_of("placeholder"), label, _why(reason, remedy))


_why = functools.lru_cache(_WHY.format)  # pickle writes one text only once
