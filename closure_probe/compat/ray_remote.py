"""The private names behind `@ray.remote`.

Ray exports a function or class once for each job, inside its first `.remote()`, and offers no hook
there. What is exported under its id is what every worker of the job will load.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import threading
import types
import uuid
from collections.abc import Callable
from typing import Any

from closure_probe.compat import names, ray_actors, ray_core

SUBMIT_TASK = "ray.remote_function:RemoteFunction._remote"
SUBMIT_ACTOR = "ray.actor:ActorClass._remote"
CALL_METHOD = "ray.actor:ActorHandle._actor_method_call"
_EXTRACT_SIGNATURE = "ray._common.signature|ray._private.signature:extract_signature"
NEEDED_TO_MEASURE = (
    ray_core.CONNECTION,
    f"{SUBMIT_TASK}@_last_export_(cluster|session)_and_job",
    f"{SUBMIT_TASK}@_function",
    f"{SUBMIT_TASK}@_is_cross_language",
    f"{SUBMIT_ACTOR}@last_export_(cluster|session)_and_job",
    f"{SUBMIT_ACTOR}@__ray_metadata__",
)
PACKING = names.Feature(
    "offload or repair tasks and actors, or apply leave= to them",
    (
        f"{SUBMIT_TASK}@_pickled_function",
        f"{SUBMIT_TASK}@_uuid",
        f"{SUBMIT_TASK}@_function_descriptor",
        f"{SUBMIT_TASK}@_function_signature",
        f"{SUBMIT_ACTOR}@actor_creation_function_descriptor",
        "ray._private.function_manager:FunctionActorManager.export_actor_class",
        "ray._private.function_manager:FunctionActorManager.export",
        "ray._private.state:actors",
        _EXTRACT_SIGNATURE,
        "ray.actor:ActorHandle._serialization_helper@_ray_actor_id",
        "ray._raylet:PythonFunctionDescriptor.from_class",
        "ray._raylet:PythonFunctionDescriptor.from_function",
        "ray.util.tracing.tracing_helper:_inject_tracing_into_function",
        *ray_actors.NAMES,
    ),
)
METHODS = names.Feature(
    "find repeated arguments of actors' methods",
    (
        f"{CALL_METHOD}@_ray_method_signatures",
        f"{CALL_METHOD}@_ray_actor_creation_function_descriptor",
    ),
)
NAMES = (SUBMIT_TASK, SUBMIT_ACTOR, CALL_METHOD, *NEEDED_TO_MEASURE, *PACKING.names, *METHODS.names)

_RAYS_HELPERS = frozenset(
    {"ActorLocationTracker", "AutoscalingCoordinatorActor", "AutoscalingRequester", "MemActor"}
    | {"ShuffleFileServer", "StatsActor", "StatsSummaryActor", "UsageCollectionActor"}
    | {"PlacementGroupCleaner", "TrainStateActor"}
)
"""The detached actors that Data and Train start under the user's job. They only keep records."""
_CLIENT_KEY = "__ray_client_mode_key__"


def is_remote(obj: object) -> bool:
    """Whether `obj` is what `@ray.remote` returns."""
    function = getattr(sys.modules.get("ray.remote_function"), "RemoteFunction", None)
    return type(obj) is function or is_actor_class(obj)


def is_actor_class(obj: object) -> bool:
    actor = getattr(sys.modules.get("ray.actor"), "ActorClass", None)
    return actor is not None and issubclass(type(obj), actor)


def class_behind(cls: type) -> type | None:
    """The user's class, if `cls` is the subclass that Ray makes of it for an actor."""
    behind: type | None = vars(cls).get("__ray_actor_class__")
    return behind


def body(remote: Any) -> Any:
    """The function or class that Ray would pickle. It is None in another language."""
    if is_actor_class(remote):
        return remote.__ray_metadata__.modified_class
    return None if remote._is_cross_language else remote._function


def current_job() -> Any:
    """A value that differs between jobs and clusters, or None without either."""
    if not ray_core.is_connected():
        return None
    return getattr(ray_core.worker(), f"current_{_job_word()}")


@functools.cache
def _job_word() -> str:
    """How the names of the attributes in which Ray notes a job end.

    Ray 2.10 has the older ending.
    """
    is_recent = hasattr(type(ray_core.worker()), "current_cluster_and_job")
    return "cluster_and_job" if is_recent else "session_and_job"


def is_exported(remote: Any) -> bool:
    if (job := current_job()) is None:
        return _CLIENT_KEY in vars(remote)
    return bool(getattr(*_export_record(remote)) == job)


def _export_record(remote: Any) -> tuple[Any, str]:
    if is_actor_class(remote):
        return remote.__ray_metadata__, f"last_export_{_job_word()}"
    return remote, f"_last_export_{_job_word()}"


def forget_export(remote: Any) -> None:
    """Undo `adopt` and `route_submissions`."""
    setattr(*_export_record(remote), None)
    vars(remote).pop("_remote", None)


def exported_state(remote: Any, *, new_identity: bool = False) -> dict[str, Any]:
    """The attributes that `remote` would gain by being exported. It does not gain them yet.

    With a `new_identity` the export is that of a copy, and `remote` remains free to make its own.
    """
    from ray._raylet import PythonFunctionDescriptor

    job = current_job()
    if _job_word().startswith("session"):
        from unittest.mock import ANY

        job = ANY, job[1]  # each process counts its own sessions, and a worker would export again
    if is_actor_class(remote):
        meta = copy.copy(remote.__ray_metadata__)
        setattr(meta, _export_record(remote)[1], job)
        if new_identity:
            fresh = PythonFunctionDescriptor.from_class(meta.modified_class.__ray_actor_class__)
            meta.actor_creation_function_descriptor = fresh
        return {"__ray_metadata__": meta}
    _finish_function(remote)
    identity = uuid.uuid4() if new_identity else remote._uuid
    descriptor = PythonFunctionDescriptor.from_function(remote._function, identity)
    return {"_uuid": identity, "_function_descriptor": descriptor, _export_record(remote)[1]: job}


def _finish_function(remote: Any) -> None:
    """Add tracing and a signature to a function, as `_remote` does before it pickles it."""
    from ray.util.tracing.tracing_helper import _inject_tracing_into_function

    if remote._function_signature is None:
        remote._function = _inject_tracing_into_function(remote._function)
        remote._function_signature = names.resolve(_EXTRACT_SIGNATURE)(remote._function)


def export(remote: Any, state: dict[str, Any], ticket: bytes) -> None:
    """Export `ticket`, a pickle that loads as the body, under the identity in `state`."""
    manager = ray_core.worker().function_actor_manager
    if is_actor_class(remote):
        meta = state["__ray_metadata__"]
        descriptor, methods = meta.actor_creation_function_descriptor, meta.method_meta.methods
        exportable = ray_actors.exportable(meta, ray_core.worker().current_job_id, ticket)
        manager.export_actor_class(exportable, descriptor, methods.keys())
    else:
        attributes = {**vars(remote), **state, "_pickled_function": ticket}
        manager.export(types.SimpleNamespace(**attributes))


def adopt(remote: Any, state: dict[str, Any]) -> None:
    """Have `remote` count as exported, with the attributes from `exported_state`."""
    if is_actor_class(remote):
        vars(remote.__ray_metadata__).update(vars(state["__ray_metadata__"]))
    else:
        vars(remote).update(state)


def reduce_with(remote: Any, state: dict[str, Any]) -> tuple[Any, ...]:
    """The reduction of `remote` as if it had adopted `state`."""
    function, args, own, *rest = remote.__reduce_ex__(5)
    return function, args, {**own, **state}, *rest


def plain_submit(remote: Any) -> Any:
    """The class's own `_remote`, which every `.remote()` and `.options().remote()` calls."""
    return inspect.getattr_static(type(remote), "_remote")


def route_submissions(remote: Any, submit: Callable[..., Any]) -> None:
    """Have `submit` take the place of `plain_submit` for this one object."""
    vars(remote)["_remote"] = submit


def submission_route(remote: Any) -> Any:
    return vars(remote).get("_remote")


def is_actor_handle(obj: object) -> bool:
    return isinstance(obj, sys.modules["ray.actor"].ActorHandle)


def users_method(handle: Any, method: str) -> tuple[str, list[str]] | None:
    """The full name and the positional parameters of a method. None for Ray's actors and trials."""
    if METHODS.why_lost():
        return None
    cls, signatures = handle._ray_actor_creation_function_descriptor, handle._ray_method_signatures
    is_trial = "train_buffered" in signatures
    if is_trial or method not in signatures or cls.module_name.partition(".")[0] == "ray":
        return None
    positional = (
        parameter for parameter in signatures[method] if parameter.kind < parameter.VAR_POSITIONAL
    )
    return f"{cls.class_name.rpartition('<locals>.')[2]}.{method}", [p.name for p in positional]


def actor_id(handle: Any) -> str:
    return str(handle._ray_actor_id.hex())


def is_dead(actor: str) -> bool:
    """Whether the actor will never start again. The public state API needs the dashboard."""
    from ray._private.state import actors

    return bool(actors(actor).get("State") == "DEAD")


def job_may_outlive_process() -> bool:
    """Whether this is a worker, or the job has a detached actor that could go on submitting."""
    import ray
    from ray._private.state import actors

    if ray_core.worker().mode != ray.SCRIPT_MODE:
        return True
    job = ray_core.worker().current_job_id.hex()
    detached = (actor for actor in actors().values() if actor["IsDetached"])
    live = (actor for actor in detached if actor["JobID"] == job and actor["State"] != "DEAD")
    return any(actor["ActorClassName"].lstrip("_") not in _RAYS_HELPERS for actor in live)


def connection_held() -> Any:
    """A lock that delays `ray.shutdown`. Calling Ray while it shuts down would end the process."""
    worker = sys.modules["ray._private.worker"]
    return getattr(worker, "_connect_or_shutdown_lock", None) or _lock_around_disconnect(worker)


@functools.cache
def _lock_around_disconnect(worker: Any) -> Any:
    """Ray 2.44 and older have no such lock, so the first step of their shutdown gets one."""
    lock, disconnect = threading.RLock(), worker.disconnect

    @functools.wraps(disconnect)
    def locked(*args: Any, **options: Any) -> Any:
        with lock:
            return disconnect(*args, **options)

    worker.disconnect = locked
    return lock
