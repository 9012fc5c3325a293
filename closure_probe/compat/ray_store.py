"""Read an object in Ray's store without unpickling it.

`ray.get` would run the user's `__setstate__`, and reset the attributes of their classes.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from closure_probe.compat import ray_core
from closure_probe.compat.names import Feature, is_a, loaded_class

NAMES = (
    "ray._private.worker:global_worker.get_serialization_context",
    "ray._raylet:CoreWorker.get_objects",
    "ray._raylet:split_buffer",
    "ray._raylet:unpack_pickle5_buffers",
)
READING = Feature("look into the objects in its store", NAMES)

_PATIENCE_MS = 1000
_NOTHING = memoryview(b"")


def ref_class() -> Any:
    """`ray.ObjectRef`, or None if Ray is not imported."""
    return loaded_class("ray.ObjectRef")


def is_ref(obj: object) -> bool:
    return type(obj) is ref_class()


def is_owned_here(obj: Any) -> bool:
    """Whether `obj` is a reference whose data goes when this process does."""
    if not is_ref(obj) or not ray_core.is_connected():
        return is_a(obj, "ray.util.client.common.ClientObjectRef") and ray_core.is_client()
    worker = bytes.fromhex(sys.modules["ray"].get_runtime_context().get_worker_id())
    owner = obj.owner_address()
    return not owner or worker in owner  # Ray 2.10 names no owner for our own puts


def local_bytes(ref: Any) -> memoryview | None:
    """An object as it lies in this node's store, or None. This starts no transfer."""
    ray = sys.modules["ray"]
    if not ray_core.is_connected() or not READING.works():
        return None
    with contextlib.suppress(ray.exceptions.RayError, TypeError):  # Ray 2.10 takes other arguments
        location = _locations([ref]).get(ref, {})
        if ray.get_runtime_context().get_node_id() in location.get("node_ids", ()):
            data = ray_core.worker().core_worker.get_objects([ref], _PATIENCE_MS)[0][0]
            return None if data is None else memoryview(data).cast("B")
    return None


def sizes_of(refs: list[Any]) -> dict[Any, int]:
    """The size of each object that exists already, as far as this process knows."""
    ray = sys.modules["ray"]
    with contextlib.suppress(ray.exceptions.RayError):
        if ray_core.is_connected():
            found = _locations(refs).items()
            return {
                ref: size for ref, location in found if (size := location["object_size"] or 0) > 0
            }
    return {}


def _locations(refs: list[Any]) -> Any:
    experimental = sys.modules["ray"].experimental
    if hasattr(experimental, "get_local_object_locations"):
        return experimental.get_local_object_locations(refs)
    return experimental.get_object_locations(refs, _PATIENCE_MS)  # Ray 2.10 has to ask the owners


def outer_part(stored: memoryview) -> memoryview:
    """The msgpack inside `local_bytes`."""
    from ray._raylet import split_buffer

    return memoryview(split_buffer(stored.obj)[0])


def pickled_parts(stored: memoryview) -> tuple[memoryview, list[memoryview]]:
    """The pickle inside `local_bytes`, and its out-of-band buffers."""
    from ray._raylet import split_buffer, unpack_pickle5_buffers

    _, pickled = split_buffer(stored.obj)
    if not len(pickled):
        return _NOTHING, []
    stream, buffers = unpack_pickle5_buffers(pickled)
    return memoryview(stream).cast("B"), [
        memoryview(b).cast("B") if len(b) else _NOTHING for b in buffers
    ]


def as_stored(value: object) -> bytes:
    """What `ray.put(value)` would write."""
    return bytes(ray_core.worker().get_serialization_context().serialize(value).to_bytes())
