"""Keep bytes in the table where Ray keeps a job's exported functions.

They last until the driver and the job's last detached actor have ended. No public store lasts
exactly as long. This module travels to workers, so `ray_core.OFFLOADING` lists its private names.
"""

from __future__ import annotations

import os
import pickle
import sys

from closure_probe.shipping import shipped

Address = tuple[bytes, bytes]
"""A key and its namespace."""

_loaded: set[tuple[Address, int]] = set()


def address_for(label: str) -> Address:
    """The place in this job's table that is called `label`."""
    from ray._private.function_manager import make_function_table_key
    from ray._private.ray_constants import KV_NAMESPACE_FUNCTION_TABLE
    from ray._private.worker import global_worker

    job, name = global_worker.current_job_id, ascii(f"closure_probe {label}").encode()
    return make_function_table_key(b"RemoteFunction", job, name), KV_NAMESPACE_FUNCTION_TABLE


def write(address: Address, data: bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(address[0], data, overwrite=True, namespace=address[1])


def read(address: Address) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    data: bytes | None = _internal_kv_get(address[0], namespace=address[1])
    return data


@shipped
def load_once(address: Address, version: int) -> None:
    """In a worker, unpickle what is at `address`, if anything, once for each `version`."""
    if is_worker() and (address, version) not in _loaded:
        _loaded.add((address, version))
        if pickled := read(address):
            pickle.loads(pickled)


def is_worker() -> bool:
    """Whether this process is one of Ray's workers."""
    ray = sys.modules.get("ray")
    return "RAY_RAYLET_PID" in os.environ and ray is not None and bool(ray.is_initialized())
