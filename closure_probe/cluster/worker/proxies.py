"""What Ray's libraries get in place of repaired or shared code.

They unpickle and pickle code again on its way, in processes that never run it. So a proxy fetches
the code where it is first called. If data goes with the code, such as `fn_kwargs`, what is fetched
is a `partial` that has the data under those names.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from closure_probe.capture.objects.wrappers import layers, name_of
from closure_probe.cluster.worker.forwarder import forwarder

Fetch = Callable[[], Any]
"""Returns the code, as by unpickling it."""


def function(code: Any, fetch: Fetch) -> Any:
    """A function that does what `code` does."""
    load = _loader(fetch, ())
    return _named_like(code, forwarder(lambda *args, **kwargs: load()[0](*args, **kwargs), code))


def training_loop(loop: Any, fetch: Fetch, beside: Sequence[str]) -> Any:
    """A loop that brings its own config, where the pickle has one."""
    load = _loader(fetch, beside)
    parameters = inspect.signature(loop).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    takes_config = any(p.default is p.empty and p.kind not in variadic for p in parameters)

    def run(config: Any) -> Any:
        real, data = load()
        return real(data.get("train_loop_config", config)) if takes_config else real()

    return _named_like(loop, run)


def map_function(fn: Any, fetch: Fetch, beside: Sequence[str]) -> Any:
    """A function or class for Ray Data that brings its own arguments."""
    load = _loader(fetch, beside)

    def call(real: Any, item: Any) -> Any:
        _, data = load()
        return real(item, *data.get("fn_args", ()), **data.get("fn_kwargs", {}))

    if not isinstance(fn, type):
        return _named_like(fn, forwarder(lambda item: call(load()[0], item), fn))

    def __init__(self: Any) -> None:
        cls, data = load()
        args, kwargs = data.get("fn_constructor_args", ()), data.get("fn_constructor_kwargs", {})
        self.real = cls(*args, **kwargs)

    method = forwarder(lambda self, item: call(self.real, item), fn.__call__)
    return type(fn.__name__, (), {"__init__": __init__, "__call__": method})


def _loader(fetch: Fetch, beside: Sequence[str]) -> Callable[[], tuple[Any, dict[str, Any]]]:
    """A function that returns the code and the data beside it, which it loads once."""
    loaded: list[tuple[Any, dict[str, Any]]] = []

    def load() -> tuple[Any, dict[str, Any]]:
        if not loaded:
            code, data = fetch(), {}
            if beside:  # a `partial` of the user's has merged with ours
                own = code.keywords.copy()
                data = {name: own.pop(name) for name in beside}
                is_bare = not code.args and not own
                code = code.func if is_bare else functools.partial(code.func, *code.args, **own)
            loaded.append((code, data))
        return loaded[0]

    return load


def _named_like(code: Any, proxy: Any) -> Any:
    proxy.__name__ = getattr(code, "__name__", None) or name_of(layers(code)[-1])
    return proxy
