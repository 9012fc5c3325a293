"""Ray Core's private names, each with the reason that no public one serves."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

NAMES = (
    "ray._private.worker:global_worker.get_serialization_context",
    "ray._private.ray_constants:FUNCTION_SIZE_ERROR_THRESHOLD",
    "ray._private.serialization:SerializationContext.is_in_band_serialization",
    "ray._private.serialization:SerializationContext.set_in_band_serialization",
    "ray._private.serialization:SerializationContext.set_out_of_band_serialization",
    "ray._private.serialization:SerializationContext.get_and_clear_contained_object_refs",
)

_DEFAULT_SIZE_LIMIT = 10**8


def is_connected() -> bool:
    """Whether this process is a driver or worker. `ray.is_initialized` also counts Ray Client."""
    worker = sys.modules.get("ray._private.worker")
    return worker is not None and bool(worker.global_worker.connected)


def worker() -> Any:
    return sys.modules["ray._private.worker"].global_worker


def function_size_limit() -> int:
    """The size from which Ray refuses an actor. Only its error message makes it public."""
    constants = sys.modules.get("ray._private.ray_constants")
    return int(constants.FUNCTION_SIZE_ERROR_THRESHOLD) if constants else _DEFAULT_SIZE_LIMIT


@contextlib.contextmanager
def unpinned_refs() -> Iterator[list[Any]]:
    """Pickle `ObjectRef`s without pinning them, and list them once the block ends.

    A ref that is pickled any other way stays in the store for the life of the driver.
    """
    refs: list[Any] = []
    if not is_connected():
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


# `ray.get` would run the user's `__setstate__`, and reset the attributes of their classes.


def stored_bytes(ref: Any, timeout_ms: int) -> memoryview | None:
    """An object as it lies in the store, not unpickled."""
    data = worker().core_worker.get_objects([ref], timeout_ms)[0][0]
    return None if data is None else memoryview(data).cast("B")


def pickled_parts(stored: memoryview) -> tuple[memoryview, list[memoryview]]:
    """The pickle inside `stored_bytes`, and its out-of-band buffers."""
    from ray._raylet import split_buffer, unpack_pickle5_buffers

    _, pickled = split_buffer(stored.obj)
    if not len(pickled):
        return memoryview(b""), []
    stream, buffers = unpack_pickle5_buffers(pickled)
    return memoryview(stream).cast("B"), [memoryview(b).cast("B") for b in buffers if len(b)]


def as_stored(value: object) -> bytes:
    """What `ray.put(value)` would write."""
    return bytes(worker().get_serialization_context().serialize(value).to_bytes())


def store_holders() -> list[int]:
    """In a worker, the processes that may have the object store's file open."""
    raylet = os.environ.get("RAY_RAYLET_PID", "")
    return [os.getpid(), int(raylet) if raylet.isdigit() else os.getppid()]


def reduce_client_stub(obj: Any) -> tuple[Any, ...] | None:
    """Ray Client's own pickler writes its references and handles as short ids."""
    return (bytes, (0,)) if type(obj).__module__ == "ray.util.client.common" else None


def is_client() -> bool:
    """Whether this process reaches its cluster through Ray Client."""
    client = sys.modules.get("ray.util.client")
    return client is not None and bool(client.ray.is_connected())
