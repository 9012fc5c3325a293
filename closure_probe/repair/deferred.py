"""Objects that exist only in a pickle: each loads as the result of a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from importlib import resources
from typing import Any, NoReturn

from closure_probe.capture.objects.pickling import is_open_file, works_only_here
from closure_probe.paths import Path
from closure_probe.repair import worker

_LOADING = (
    "(exec(source, scope := {{'__name__': 'closure_probe_{name}', '__source__': source, "
    "'__loading__': loading}}), scope['main'])[1]"
)
_WHY = "cannot be used in a worker: closure_probe left it behind, because {}. {}."
_CREATE_IT = "Create it inside the code that runs there, and assign it before this use"
_KEEP_IT = "Take it out of leave=, or create it in the worker, and assign it before this use"
_OPEN_IT = (
    "Keep its file's name, and open it in the worker when it is first needed. Or tell "
    "closure_probe.register_repair how to open it there"
)
_USE_IT_HERE = "Use it in the process that made it, and send only its results"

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
    remedy = _KEEP_IT if reason == BY_REQUEST else _OPEN_IT if is_open_file(obj) else _CREATE_IT
    remedy = _USE_IT_HERE if works_only_here(obj) else remedy
    label = f"{path} ({type(obj).__name__})"
    return Deferred(main_of("placeholder"), label, _why(reason, remedy))


_why = functools.lru_cache(_WHY.format)  # pickle writes one text only once
