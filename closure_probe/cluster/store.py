"""Keep one packed trainable in the object store, for exactly as long as it is needed."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import ray
from ray import cloudpickle

from closure_probe.errors import ClosureTooLargeError
from closure_probe.private import ray_internals, torch_internals
from closure_probe.report import Report
from closure_probe.sizes import format_apart
from closure_probe.transport import mapping, parcel
from closure_probe.transport.packing import pack

_WORKER_MODULES = (mapping, parcel, ray_internals, torch_internals)
_by_value_lock = threading.Lock()


class Payload:
    """An object in the store. It is freed by `close`, whoever still has its `ticket`."""

    def __init__(self, obj: object, report: Report) -> None:
        capacity = _capacity()
        with ray_internals.unpinned_refs() as inner_refs:
            packed = pack(obj)
        self.nbytes = packed.nbytes
        if self.nbytes > capacity:
            raise _does_not_fit(self.nbytes, capacity, report)
        try:
            with _sent_by_value():
                self._ref = ray.put((packed, ray_internals.store_holders, inner_refs))
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise _does_not_fit(self.nbytes, capacity, report) from error
        with ray_internals.unpinned_refs():
            self.ticket: bytes = cloudpickle.dumps(self._ref)
        """The pickled reference to `(parcel, store_holders, refs inside the parcel)`."""

    def close(self) -> None:
        self._ref = None


@contextlib.contextmanager
def _sent_by_value() -> Iterator[None]:
    """The code that opens a parcel goes with it, for workers that lack this package."""
    with _by_value_lock, contextlib.ExitStack() as stack:
        for module in _WORKER_MODULES:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _capacity() -> int:
    """The size of the store on this node, where `ray.put` writes."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    return int(node["Resources"].get("object_store_memory", sys.maxsize))


def _does_not_fit(size: int, capacity: int, report: Report) -> ClosureTooLargeError:
    needed, held = format_apart(size, capacity)
    return ClosureTooLargeError(
        f"The trainable needs {needed} in Ray's object store, and this node's store of {held} has "
        "no room for it. Raise object_store_memory in ray.init(), or --object-store-memory in "
        "`ray start`.",
        report,
    )
