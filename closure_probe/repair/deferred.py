"""Objects that exist only in a pickle: each loads as the result of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import resources
from typing import Any, NoReturn

from closure_probe.repair import worker

_LOADING = (
    "(exec(source, scope := {{'__name__': 'closure_probe_{name}', '__source__': source, "
    "'__loading__': loading}}), scope['main'])[1]"
)


class Deferred:
    """Loads as `function(*args)`. It can be a reduction's function, if that result is callable."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction

    def __call__(self, *args: Any) -> NoReturn:
        raise TypeError("Only what this loads as can be called.")


@functools.cache
def main_of(name: str) -> Deferred:
    """Loads as `main` of a module in `worker`, whose source is in the pickle."""
    source = (resources.files(worker) / f"{name}.py").read_text(encoding="ascii")
    loading = _LOADING.format(name=name)
    return Deferred(eval, loading, {"source": source, "loading": loading})


def placeholder(path: str, obj: object, *, by_request: bool) -> Deferred:
    """Loads as an object whose every use raises an error about `obj` at `path`."""
    why, remedy = "it cannot be pickled", "Create it inside the code that runs there"
    if by_request:
        why, remedy = "leave= names it", "Take it out of leave=, or create it in the worker"
    label = f"{path} ({type(obj).__name__})"
    return Deferred(
        main_of("placeholder"),
        label,
        f"{label} cannot be used in a worker: closure_probe left it behind, because {why}. "
        f"{remedy}, and assign it before this use.",
    )
