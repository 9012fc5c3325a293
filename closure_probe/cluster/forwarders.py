"""Functions and classes that only pass their calls on.

Ray insists on real functions and classes, where any callable would do. Cloudpickle sends these by
value. They use no global, so a worker can load them without this package.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

_OF_A_METHOD = inspect.signature(lambda self, *args, **kwargs: None)


def forwarding_class(
    like: type, base: type, methods: Mapping[str, Callable[..., Any]], metaclass: Any = None
) -> Any:
    """A subclass of `base` with the name of `like`, whose methods only call those functions.

    Each function gets the instance first, or the class where `like` has a class or static method.
    """
    members = {name: getattr(like, name) for name in ("__module__", "__qualname__", "__doc__")}
    for name, function in methods.items():
        model = inspect.getattr_static(like, name, None)
        method = forwarder(function, model)
        method.__name__, method.__signature__ = name, _OF_A_METHOD
        is_of_class = isinstance(model, classmethod | staticmethod)
        members[name] = classmethod(method) if is_of_class else method
    return (metaclass or type(base))(like.__name__, (base,), members)


def forwarder(function: Any, like: Any = None) -> Any:
    """A function that only calls `function`. It is a generator or coroutine if `like` is one.

    `like` defaults to `function`. Ray and `inspect` tell the kinds apart by their code, so each
    kind has its own wrapper.
    """
    like = function if like is None else like
    if inspect.isgeneratorfunction(like):

        def closure_probe_forward(*args: Any, **kwargs: Any) -> Any:
            return (yield from function(*args, **kwargs))

    elif inspect.iscoroutinefunction(like):

        async def closure_probe_forward(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            return await function(*args, **kwargs)

    elif inspect.isasyncgenfunction(like):

        async def closure_probe_forward(*args: Any, **kwargs: Any) -> Any:
            generator = function(*args, **kwargs)
            try:
                async for item in generator:
                    yield item
            finally:
                await generator.aclose()

    else:

        def closure_probe_forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    return closure_probe_forward
