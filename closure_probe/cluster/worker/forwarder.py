"""A function that stands in front of another."""

from __future__ import annotations

import inspect
from typing import Any


def forwarder(function: Any, like: Any = None) -> Any:
    """A function that only calls `function`. It is a generator or coroutine if `like` is one.

    `like` defaults to `function`. Ray and `inspect` tell the kinds apart by their code, so each
    kind has its own wrapper. No wrapper uses a global, so that a worker can load it without this
    package.
    """
    like = function if like is None else like
    if inspect.isgeneratorfunction(like):

        def probed_trainable(*args: Any, **kwargs: Any) -> Any:
            return (yield from function(*args, **kwargs))

    elif inspect.iscoroutinefunction(like):

        async def probed_trainable(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            return await function(*args, **kwargs)

    elif inspect.isasyncgenfunction(like):

        async def probed_trainable(*args: Any, **kwargs: Any) -> Any:
            generator = function(*args, **kwargs)
            try:
                async for item in generator:
                    yield item
            finally:
                await generator.aclose()

    else:

        def probed_trainable(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    return probed_trainable
