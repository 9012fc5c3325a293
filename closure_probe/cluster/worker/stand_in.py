"""The small class that Ray gets in place of a large trainable.

Tune turns every trainable into a class, and so one stand-in serves functions, generators and
classes alike: it fetches the real class, makes an instance, and forwards each call to it.
"""

from __future__ import annotations

import inspect
import sys
import uuid
from collections.abc import Callable
from typing import Any

from closure_probe.submission.session import SESSION

_RESIZE_NOTE = (
    "closure_probe shares large captured tensors between trials, and a shared tensor cannot grow. "
    "Pass copy_on_write=False to guard() or probe(), or clone the tensor first."
)


def is_stand_in(obj: object) -> bool:
    return isinstance(obj, type) and "_closure_probe_token" in vars(obj)


def original_of(obj: Any) -> Any:
    """The driver's class behind a stand-in, while that class lives. Otherwise None."""
    return SESSION.originals.get(obj._closure_probe_token) if is_stand_in(obj) else None


def make_stand_in(real: Any, redeem: Callable[[], Any], *, copy_on_write: bool) -> type:
    """Stand in for the class `real`, which `redeem` fetches from the store."""
    from ray.tune.trainable import FunctionTrainable, Trainable

    token, name = uuid.uuid4().hex, real.__name__
    SESSION.originals[token] = real

    def real_class() -> Any:
        session = getattr(sys.modules.get(__name__), "SESSION", None)  # a worker may have none
        return (session and session.originals.get(token)) or redeem()

    def explain(error: BaseException) -> None:
        if copy_on_write and "not resizable" in str(error):
            if sys.version_info >= (3, 11):
                error.add_note(_RESIZE_NOTE)
            else:
                error.args = (f"{error}\n{_RESIZE_NOTE}",)

    def forwarder(method: str) -> Callable[..., Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(self._real, method)(*args, **kwargs)
            except RuntimeError as error:
                explain(error)
                raise

        async def forward_async(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await getattr(self._real, method)(*args, **kwargs)

        return forward_async if inspect.iscoroutinefunction(getattr(real, method)) else forward

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            self._real = real_class()(*args, **kwargs)
        except RuntimeError as error:
            explain(error)
            raise

    def __repr__(self: Any) -> str:
        return repr(self._real) if "_real" in vars(self) else name

    def default_resource_request(cls: type, config: dict[str, Any]) -> Any:
        return real_class().default_resource_request(config)

    members: dict[str, Any] = {method: forwarder(method) for method in _methods(real)}
    members.update(__init__=__init__, __module__=real.__module__, _closure_probe_token=token)
    if real.__repr__ is not object.__repr__:  # Ray labels an actor's output with it
        members.update(__repr__=__repr__)
    if _asks_for_resources(real):
        members.update(default_resource_request=classmethod(default_resource_request))
    base = FunctionTrainable if issubclass(real, FunctionTrainable) else Trainable
    return type(name, (base,), members)


def _methods(cls: type) -> list[str]:
    """The instance methods that can be called on an actor."""
    names = (name for name in dir(cls) if not name.startswith("__"))
    return [n for n in names if _is_instance_method(inspect.getattr_static(cls, n, None))]


def _is_instance_method(member: object) -> bool:
    return (
        inspect.isroutine(member)
        and not isinstance(member, staticmethod | classmethod)
        and callable(member)
    )


def _asks_for_resources(cls: Any) -> bool:
    from ray.tune import Trainable

    own, inherited = cls.default_resource_request, Trainable.default_resource_request
    return bool(own.__code__ != inherited.__code__)
