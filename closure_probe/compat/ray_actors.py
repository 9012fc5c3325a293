"""Export an actor's class so that a handle to the actor costs nothing.

Any process that gets a handle loads the actor's class, only to read the signatures and options of
its methods. For an offloaded class that would fetch and pin the payload, which may also be gone by
then. So what we export loads as an empty class, the shell, and fills Ray's cache of signatures and
options itself. Only the actor's own process makes an instance, and the shell then loads the real
class. This module travels to workers.
"""

from __future__ import annotations

import copy
import inspect
import pickle
from typing import Any

from closure_probe.shipping import Deferred, shipped

NAMES = (
    "ray.actor:_ActorClassMethodMetadata._cache",
    "ray.actor:_ActorClassMethodMetadata.create@signatures",
    "ray._private.function_manager:FunctionActorManager.load_actor_class@_loaded_actor_classes",
)

_own_classes: set[Any] = set()
"""The ids of the classes of which this process is an actor."""


def exportable(meta: Any, job: Any, ticket: bytes) -> Any:
    """What to export for an actor class, given its metadata and a pickle that loads as it."""
    descriptor, name = meta.actor_creation_function_descriptor, meta.modified_class.__name__
    export = Deferred(_load, descriptor, name, _without_code(meta.method_meta), job, ticket)
    vars(export).update(__name__=name, __code__=exportable.__code__)  # Ray reads these
    return export


@shipped
def _load(descriptor: Any, name: str, methods: Any, job: Any, ticket: bytes) -> Any:
    import ray

    if descriptor.function_id in _own_classes:
        return pickle.loads(ticket)

    def become_real(shell: type) -> Any:
        manager = ray._private.worker.global_worker.function_actor_manager
        del manager._loaded_actor_classes[descriptor.function_id]
        _own_classes.add(descriptor.function_id)
        real = manager.load_actor_class(job, descriptor)
        return real.__new__(real)

    ray.actor._ActorClassMethodMetadata._cache.setdefault(descriptor, methods)
    return type(name, (), {"__new__": become_real})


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
