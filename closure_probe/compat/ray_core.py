"""Ray Core's private names, each with the reason that no public one serves."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

from closure_probe.compat.names import Feature, loaded_class

_CONTEXT = "ray._private.serialization:SerializationContext"

CONNECTION = "ray._private.worker:global_worker.connected"
UNPINNED_REFS = Feature(
    "free offloaded data, or references that it has measured, before the driver ends",
    (
        "ray._private.worker:global_worker.get_serialization_context",
        f"{_CONTEXT}.is_in_band_serialization",
        f"{_CONTEXT}.set_in_band_serialization",
        f"{_CONTEXT}.set_out_of_band_serialization",
        f"{_CONTEXT}.get_and_clear_contained_object_refs",
    ),
)
SIZE_LIMIT = Feature(
    "read Ray's size limit, and takes it to be 95 MiB",
    ("ray._private.ray_constants:FUNCTION_SIZE_ERROR_THRESHOLD",),
)
OFFLOADING = Feature(
    "offload anything",
    (
        "ray._private.function_manager:make_function_table_key",
        "ray._private.ray_constants:KV_NAMESPACE_FUNCTION_TABLE",
        "ray.experimental.internal_kv:_internal_kv_get",
        "ray.experimental.internal_kv:_internal_kv_put",
    ),
)
NAMES = (CONNECTION, *UNPINNED_REFS.names, *SIZE_LIMIT.names, *OFFLOADING.names)

_OUR_TASKS = ("closure_probe.compat.", "closure_probe.cluster.planning")
_DEFAULT_SIZE_LIMIT = 10**8
_CLIENT_STUBS = "ray.util.client.common"

_is_dry = contextvars.ContextVar("is_dry", default=False)


def is_connected() -> bool:
    """Whether this process is a driver or worker. `ray.is_initialized` also counts Ray Client."""
    return bool(getattr(worker(), "connected", False))


def worker() -> Any:
    """Ray's state in this process, or None if Ray is not imported."""
    return getattr(sys.modules.get("ray._private.worker"), "global_worker", None)


def function_size_limit() -> int:
    """The size from which Ray refuses an actor. Only its error message makes it public."""
    constants = sys.modules.get("ray._private.ray_constants")
    return int(getattr(constants, "FUNCTION_SIZE_ERROR_THRESHOLD", _DEFAULT_SIZE_LIMIT))


@contextlib.contextmanager
def unpinned_refs() -> Iterator[list[Any]]:
    """Pickle `ObjectRef`s without pinning them, and list them once the block ends.

    A ref that is pickled any other way stays in the store for the life of the driver.
    """
    refs: list[Any] = []
    if not is_connected() or not UNPINNED_REFS.works():
        yield refs
        return
    context = worker().get_serialization_context()
    nested = context.is_in_band_serialization()
    context.set_in_band_serialization()
    try:
        yield refs
    finally:
        if not nested:
            context.set_out_of_band_serialization()
            refs.extend(context.get_and_clear_contained_object_refs())


@contextlib.contextmanager
def dry_run() -> Iterator[list[Any]]:
    """Pickle only to measure: as `unpinned_refs`, and let reducers know that nothing is sent."""
    token = _is_dry.set(True)
    try:
        with unpinned_refs() as refs:
            yield refs
    finally:
        _is_dry.reset(token)


def is_dry_run() -> bool:
    return _is_dry.get()


def is_handle_class(cls: type) -> bool:
    """Whether an instance is a reference or an actor's handle, of Ray or of Ray Client."""
    handles = filter(None, map(loaded_class, ("ray.ObjectRef", "ray.actor.ActorHandle")))
    return issubclass(cls, tuple(handles)) or cls.__module__ == _CLIENT_STUBS


def reduce_client_stub(obj: Any) -> tuple[Any, ...] | None:
    """A small reduction for a reference or handle of Ray Client, or None for anything else.

    Ray Client's own pickler writes these as short ids, and cloudpickle refuses them.
    """
    return (bytes, (0,)) if type(obj).__module__ == _CLIENT_STUBS else None


def is_client() -> bool:
    """Whether this process reaches its cluster through Ray Client."""
    client = sys.modules.get("ray.util.client")
    return client is not None and bool(client.ray.is_connected())


def hides_unassigned_gpus(runtime_env: Any = None) -> bool:
    """Whether a worker that asks for no GPU will see none, going by the variables that we can see.

    Ray hid them by default up to 2.55.
    """
    import ray

    jobs = ray.get_runtime_context().runtime_env if is_connected() else {}
    given = (env.get("env_vars") or {} for env in (runtime_env or {}, jobs))
    variables = collections.ChainMap(*given, os.environ)

    def is_set(name: str, default: bool = False) -> bool:
        return str(variables.get(name, default)).lower() in ("1", "true")

    release = tuple(map(int, ray.__version__.split(".")[:2]))
    hides = release < (2, 50) or is_set("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", release < (2, 56))
    return hides and not is_set("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES")


def is_installed() -> bool:
    return importlib.util.find_spec("ray") is not None


def is_rays_own(code: Any) -> bool:
    """Whether a function or class is Ray's, or one of ours, and so not for the user to shrink."""
    module = str(getattr(code, "__module__", ""))
    return module.partition(".")[0] == "ray" or module.startswith(_OUR_TASKS)


def can_get_gpu() -> bool:
    """Whether the cluster has a GPU, or says that its autoscaler could add one."""
    import ray

    if ray.cluster_resources().get("GPU"):
        return True
    with contextlib.suppress(Exception):
        return bool(ray._private.state.state.get_max_resources_from_cluster_config().get("GPU"))
    return False
