"""Keep bytes in the table where Ray keeps a job's exported functions.

They last until the driver and the job's last detached actor have ended. No public store lasts
exactly as long. These functions travel to workers by value.
"""

from __future__ import annotations

from closure_probe.compat.names import Feature
from closure_probe.compat.ray_core import worker

NAMES = (
    "ray._private.function_manager:make_function_table_key",
    "ray._private.ray_constants:KV_NAMESPACE_FUNCTION_TABLE",
    "ray.experimental.internal_kv:_internal_kv_get",
    "ray.experimental.internal_kv:_internal_kv_put",
)
OFFLOADING = Feature("offload anything", NAMES)

LOAD_ONCE = """
import os, pickle, sys
seen = vars(sys).setdefault("closure_probe_loaded", set())
if "RAY_RAYLET_PID" in os.environ and "ray" in sys.modules and (address, version) not in seen:
    from ray.experimental.internal_kv import _internal_kv_get
    seen.add((address, version))
    if sys.modules["ray"].is_initialized():
        pickle.loads(_internal_kv_get(address[0], namespace=address[1]) or b"N.")
"""
"""Source that has a worker unpickle what is at `address`, if anything, once for each `version`."""

Address = tuple[bytes, bytes]
"""A key and its namespace."""


def address_for(label: str) -> Address:
    """The place in this job's table that is called `label`."""
    from ray._private.function_manager import make_function_table_key
    from ray._private.ray_constants import KV_NAMESPACE_FUNCTION_TABLE

    job, name = worker().current_job_id, ascii(f"closure_probe {label}").encode()
    return make_function_table_key(b"RemoteFunction", job, name), KV_NAMESPACE_FUNCTION_TABLE


def write(address: Address, data: bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(address[0], data, overwrite=True, namespace=address[1])


def read(address: Address) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    data: bytes | None = _internal_kv_get(address[0], namespace=address[1])
    return data
