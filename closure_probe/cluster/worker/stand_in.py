"""The small class that Ray gets in place of a large trainable.

Tune turns every trainable into a class, and so one stand-in serves functions, generators and
classes alike: it fetches the real class, makes an instance, and forwards each call to it.
"""

from __future__ import annotations

import inspect
import pickle
import sys
import uuid
from collections.abc import Callable
from typing import Any

from closure_probe.compat import ray_tune
from closure_probe.submission.session import SESSION


def is_stand_in(obj: object) -> bool:
    return isinstance(obj, type) and "_closure_probe_token" in vars(obj)


def token_of(stand_in: Any) -> str:
    """The text that is in every pickle of one stand-in, and in no other."""
    return str(stand_in._closure_probe_token)


def original_of(obj: Any) -> Any:
    """The driver's class behind a stand-in, while that class lives. Otherwise None."""
    return SESSION.originals.get(token_of(obj)) if is_stand_in(obj) else None


def make_stand_in(real: Any, ticket: bytes, *, loads_late: bool = False) -> type:
    """A small class that behaves as `real` does. `ticket` is a pickle that loads as `real`.

    Tune runs a function trainable on a new thread for each trial. With `loads_late`, each trial
    loads the function on that thread, which an object such as a SQLite connection needs.
    """
    from ray.tune.trainable import FunctionTrainable, Trainable

    token, name = uuid.uuid4().hex, real.__name__
    SESSION.originals[token] = real
    base = FunctionTrainable if issubclass(real, FunctionTrainable) else Trainable
    methods, class_methods, attributes = _members(real, base)
    run_function = ray_tune.RUN_FUNCTION
    redeemed: list[Any] = []

    def real_class() -> Any:
        session = getattr(sys.modules.get(__name__), "SESSION", None)  # a worker may have none
        if original := session and session.originals.get(token):
            return original
        if not redeemed:
            redeemed.append(pickle.loads(ticket))
        return redeemed[0]

    def forwarder(method: str) -> Callable[..., Any]:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(self._real, method)(*args, **kwargs)

        async def forward_async(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await getattr(self._real, method)(*args, **kwargs)

        return forward_async if inspect.iscoroutinefunction(getattr(real, method)) else forward

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._real = real_class()(*args, **kwargs)

    def __repr__(self: Any) -> str:
        return repr(self._real) if "_real" in vars(self) else name

    def class_forwarder(method: str) -> Any:
        return staticmethod(lambda *args, **kwargs: getattr(real_class(), method)(*args, **kwargs))

    def __getattr__(self: Any, attribute: str) -> Any:
        if "_real" not in vars(self) or attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(self._real, attribute)

    class Borrower(type):
        """Gives the real class's attributes on request.

        Ray lists only a class's own, so loads none.
        """

        def __getattr__(cls, attribute: str) -> Any:
            if attribute not in attributes:
                raise AttributeError(f"type object {name!r} has no attribute {attribute!r}")
            return getattr(real_class(), attribute)

    def load_and_run(self: Any, *args: Any) -> Any:
        return getattr(pickle.loads(ticket), run_function)(self, *args)

    members: dict[str, Any] = {method: forwarder(method) for method in methods}
    members.update(__init__=__init__, __getattr__=__getattr__)
    if loads_late and ray_tune.is_plain_function_class(real):
        members = {run_function: load_and_run}
    members.update({method: class_forwarder(method) for method in class_methods})
    members.update(_closure_probe_token=token)
    members.update(__module__=real.__module__, __qualname__=real.__qualname__, __doc__=real.__doc__)
    if real.__repr__ is not object.__repr__:  # Ray labels an actor's output with it
        members.update(__repr__=__repr__)
    return Borrower(name, (base,), members)


def _members(cls: type, base: type) -> tuple[list[str], list[str], frozenset[str]]:
    """The names of a class's methods, of its own static and class methods, and of all else."""
    methods, class_methods, attributes = [], [], set()
    for name in (name for name in dir(cls) if not name.startswith("__")):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            if member is not inspect.getattr_static(base, name, None):
                class_methods.append(name)
        elif inspect.isroutine(member) and callable(member) and hasattr(type(member), "__get__"):
            methods.append(name)
        else:
            attributes.add(name)
    return methods, class_methods, frozenset(attributes)
