"""Keep one packed object in the object store, for exactly as long as it is needed."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.cluster.gpus import no_gpu_message
from closure_probe.compat import ray_core
from closure_probe.compat.picklers import pickler_class
from closure_probe.errors import ClosureTooLargeError
from closure_probe.report import Report
from closure_probe.sizes import format_apart
from closure_probe.submission import notices
from closure_probe.submission.session import SESSION
from closure_probe.transport.packer import pack
from closure_probe.transport.worker import BY_VALUE

_WORKER_MODULES = (*BY_VALUE, ray_core)


class Payload:
    """An object in the store. It is freed when this is closed or dropped, and no sooner."""

    def __init__(
        self, obj: object, report: Report, visit: Callable[[Any], None] = lambda obj: None
    ) -> None:
        import ray

        capacity = _capacity()
        with ray_core.unpinned_refs() as inner_refs:
            packed = pack(obj, pickler_class(), visit)
        if packed.nbytes > capacity:
            raise _does_not_fit(packed.nbytes, capacity, report)
        try:
            with _sent_by_value():
                self.ref = ray.put((packed, ray_core.store_holders, inner_refs))
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise _does_not_fit(packed.nbytes, capacity, report) from error
        self._report = report
        notices.log_moved(report, packed.nbytes)

    def redeemer(self, *, copy_on_write: bool) -> Callable[[], Any]:
        """A function that loads the object in any worker. It does not keep the object stored."""
        import ray

        with ray_core.unpinned_refs():
            ticket = ray.cloudpickle.dumps(self.ref)
        without_gpu = no_gpu_message(self._report) or "No GPU is here for its CUDA tensors."
        ended = (
            f"closure_probe offloaded this {self._report.subject}, and its data is no longer in "
            f"the object store. Submit the {self._report.subject} itself again."
        )

        def redeem() -> Any:
            try:
                packed, store_holders, _ = ray.get(pickle.loads(ticket))
            except ray.exceptions.ObjectLostError as error:
                raise RuntimeError(ended) from error
            if packed.gpus and not sys.modules["torch"].cuda.device_count():
                raise RuntimeError(without_gpu)
            return packed.open(store_holders() if copy_on_write else ())

        return redeem

    def close(self) -> None:
        self.ref = None


@contextlib.contextmanager
def _sent_by_value() -> Iterator[None]:
    """Have the code that opens a parcel pickled with it, for workers that lack this package."""
    from ray import cloudpickle

    with SESSION.lock, contextlib.ExitStack() as stack:
        for module in _WORKER_MODULES:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _capacity() -> int:
    """The size of the store on this node, where `ray.put` writes."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    return int(node["Resources"].get("object_store_memory", sys.maxsize))


def _does_not_fit(size: int, capacity: int, report: Report) -> ClosureTooLargeError:
    needed, held = format_apart(size, capacity)
    return ClosureTooLargeError(
        f"The {report.subject} needs {needed} in Ray's object store, and this node's store of "
        f"{held} has no room for it. Raise object_store_memory in ray.init(), or "
        "--object-store-memory in `ray start`.",
        report,
    )
