"""What the functions do that Train, Data and RLlib get in place of repaired or shared code.

Those libraries unpickle and pickle code again on its way, in processes that never run it. So the
code is fetched where it is first called.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from closure_probe.shipping import shipped


class LazyCode:
    """Code, and the data that goes beside it, such as `fn_kwargs`."""

    def __init__(self, fetch: Callable[[], Any], beside: Sequence[str] = ()) -> None:
        """`fetch` returns the code, or a `partial` of it that has the data under those names."""
        self._fetch, self._beside = fetch, beside

    @functools.cached_property
    def parts(self) -> tuple[Any, dict[str, Any]]:
        code = self._fetch()
        if not self._beside:
            return code, {}
        own = code.keywords.copy()  # a `partial` of the user's has merged with ours
        data = {name: own.pop(name) for name in self._beside}
        is_bare = not code.args and not own
        return code.func if is_bare else functools.partial(code.func, *code.args, **own), data

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.parts[0](*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return shipped(LazyCode), (self._fetch, self._beside)


@shipped
def train(loop: LazyCode, takes_config: bool, config: Any) -> Any:
    return loop(loop.parts[1].get("train_loop_config", config)) if takes_config else loop()


@shipped
def map_item(code: LazyCode, item: Any) -> Any:
    function, data = code.parts
    return _call(function, item, data)


@shipped
def construct_mapper(code: LazyCode, self: Any) -> None:
    cls, data = code.parts
    self.real = cls(*data.get("fn_constructor_args", ()), **data.get("fn_constructor_kwargs", {}))


@shipped
def call_mapper(code: LazyCode, self: Any, item: Any) -> Any:
    return _call(self.real, item, code.parts[1])


def _call(function: Any, item: Any, data: dict[str, Any]) -> Any:
    return function(item, *data.get("fn_args", ()), **data.get("fn_kwargs", {}))
