"""Export an actor's class so that a handle to the actor costs nothing.

Any process that gets a handle loads the actor's class, only to read the signatures and options of
its methods. For an offloaded class that would fetch and pin the payload, which may also be gone by
then. So what we export loads as an empty class, the shell, and fills Ray's cache of signatures and
options itself. Only the actor's own process makes an instance, and the shell then loads the real
class.
"""

from __future__ import annotations

import copy
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from closure_probe.compat import ray_core

NAMES = (
    "ray.actor:_ActorClassMethodMetadata._cache",
    "ray.actor:_ActorClassMethodMetadata.create@signatures",
    "ray._private.function_manager:FunctionActorManager.load_actor_class@_loaded_actor_classes",
)


def exportable(meta: Any, ticket: bytes) -> Any:
    """What to export for an actor class, given its metadata and a pickle that loads as it."""
    descriptor, name = meta.actor_creation_function_descriptor, meta.modified_class.__name__
    methods, job = _without_code(meta.method_meta), ray_core.worker().current_job_id

    def load() -> Any:
        """This travels by value, and so uses nothing of this package."""
        import ray

        worker = ray._private.worker.global_worker
        if vars(worker).get("closure_probe_actor") == descriptor.function_id:
            return pickle.loads(ticket)

        def become_real(shell: type) -> Any:
            manager = worker.function_actor_manager
            del manager._loaded_actor_classes[descriptor.function_id]
            vars(worker)["closure_probe_actor"] = descriptor.function_id
            real = manager.load_actor_class(job, descriptor)
            return real.__new__(real)

        ray.actor._ActorClassMethodMetadata._cache.setdefault(descriptor, methods)
        return type(name, (), {"__new__": become_real})

    return _LoadsAs(load, name)


def _without_code(methods: Any) -> Any:
    """A class's method metadata, less the methods and any data in their signatures."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.empty if parameter.default is parameter.empty else None
        return parameter.replace(default=default, annotation=parameter.empty)

    light = copy.copy(methods)
    light.methods = dict.fromkeys(methods.methods)
    light.signatures = {
        name: [*map(bare, parameters)] for name, parameters in methods.signatures.items()
    }
    return light


class _LoadsAs:
    """Unpickles as the result of `load`. Ray reads a name and code from what it exports."""

    def __init__(self, load: Callable[[], Any], name: str) -> None:
        self._load, self.__name__, self.__code__ = load, name, load.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return self._load, ()
