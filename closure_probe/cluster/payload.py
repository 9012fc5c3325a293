"""Keep one packed object in the object store, for exactly as long as it is needed."""

from __future__ import annotations

import io
import pickle
import threading
import uuid
from typing import Any

from closure_probe.cluster.envelope import if_no_gpu, with_worker_code
from closure_probe.cluster.worker.ticket import Ticket
from closure_probe.compat import ray_archive, ray_core
from closure_probe.errors import ClosureTooLargeError
from closure_probe.report import Report
from closure_probe.sizes import format_size
from closure_probe.submission import notices
from closure_probe.submission.decision import Offload
from closure_probe.transport.worker.parcel import Parcel


class Payload:
    """A packed object in the object store, from `put` until `close`.

    Plain Ray keeps exported code until the job ends, and programs count on that in ways that no
    driver can see: Ray reruns a task whose result was lost, or the user runs a trainable's name
    again. So if Ray accepts the size, `archive` copies the payload into Ray's table of functions
    before it is freed.
    """

    def __init__(self, decision: Offload, label: str | None = None) -> None:
        """In the archive, a payload replaces any earlier one with the same `label`."""
        # Not the decision itself: it holds the user's objects, and we may be kept for good.
        self._report, self._route = decision.report, decision.route
        self._if_no_gpu, self._serial = if_no_gpu(decision), uuid.uuid4().hex
        self._address = ray_archive.address_for(label or self._serial)
        self._ref: Any = None
        self._stored_bytes, self._gpu_bytes = 0, (0, 0)
        self._has_label = bool(label)
        self._lock = threading.Lock()
        self.is_archived = False

    def put(self, parcel: Parcel) -> None:
        """Store `parcel`.

        Packing has pinned the references and actors in it for the life of this process, as Ray does
        for any code that it pickles. Only the reference to the payload itself is not pinned.
        """
        import ray

        if self._has_label:
            ray_archive.write(self._address, b"")  # or each worker would fetch the old one
        try:
            self._ref = ray.put(parcel.to_plain())
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise _does_not_fit(parcel.nbytes, self._report) from error
        self._stored_bytes, self._gpu_bytes = parcel.nbytes, parcel.gpu_bytes()

    def announce(self, *others: Payload) -> None:
        """Log what moved, once nothing more can go wrong. `others` have the rest of its report."""
        sizes = ((payload._stored_bytes, *payload._gpu_bytes) for payload in (self, *others))
        notices.log_moved(self._report, *map(sum, zip(*sizes, strict=True)))

    def ticket(self, *, copy_on_write: bool) -> bytes:
        """A pickle that loads as the object. It does not keep the object stored."""
        import ray

        subject = self._report.subject
        if_gone = (
            f"closure_probe offloaded this {subject}, and its data is no longer in the "
            f"object store. Submit the {subject} itself again."
        )
        with ray_core.unpinned_refs():
            ref = ray.cloudpickle.dumps(self._ref)
        fields = ref, self._address, self._serial, copy_on_write, if_gone, self._if_no_gpu
        return with_worker_code(Ticket(*fields))

    def archive(self) -> bool:
        """Copy the payload to where it lasts for the job, if Ray accepts its size.

        Say if it is there.
        """
        import ray

        with self._lock:
            if not self.is_archived and self._ref and self._route.accepts(self._report.total_bytes):
                plain = Parcel.from_plain(ray.get(self._ref)).to_plain()
                data = io.BytesIO()
                data.write(self._serial.encode())
                pickle.dump(plain, data, protocol=5)
                ray_archive.write(self._address, data.getvalue())
                self.is_archived = True
        return self.is_archived

    def close(self) -> None:
        """Free the stored object now, even though a traceback may still hold this `Payload`."""
        self._ref = None


def _does_not_fit(size: int, report: Report) -> ClosureTooLargeError:
    return ClosureTooLargeError(
        f"it needs {format_size(size)}, and neither this node's object store nor the disk behind "
        "that has room. Raise object_store_memory in ray.init(), or "
        "--object-store-memory in `ray start`.",
        report,
    )
