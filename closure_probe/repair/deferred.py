"""Objects that exist only in a pickle: each loads as the result of a call."""

from __future__ import annotations

import functools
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
_LEFT = _WHY.format("leave= names it", "Take it out of leave=, or create it in the worker")
_UNPICKLABLE = _WHY.format("it cannot be pickled", "Create it inside the code that runs there")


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


@functools.cache
def main_of(name: str) -> Deferred:
    """Loads as the `main` of a module in `worker`. The pickle has the source of that module."""
    source = (resources.files(worker) / f"{name}.py").read_text(encoding="ascii")
    loading = _LOADING.format(name=name)
    return Deferred(eval, loading, {"source": source, "loading": loading})


def placeholder(path: Path, obj: object, *, by_request: bool) -> Deferred:
    """Loads as an object whose every use raises an error about `obj` at `path`."""
    label = f"{path} ({type(obj).__name__})"
    return Deferred(main_of("placeholder"), label, _LEFT if by_request else _UNPICKLABLE)
