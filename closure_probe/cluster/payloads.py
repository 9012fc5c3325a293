"""Pack an object as a decision says, and keep it for workers for exactly as long as they need it.

A *parcel* is the packed object. A *payload* is a parcel that waits for workers, usually in the
object store. Its *ticket* is the pickle that Ray gets, and that loads as the object.
"""

from __future__ import annotations

import collections
import io
import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.skeleton import Skeleton, Substitute
from closure_probe.compat import ray_archive, ray_core, ray_remote
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError, ClosureTooLargeError, describe_error
from closure_probe.guards import notices
from closure_probe.guards.decision import Offload, Pack
from closure_probe.guards.examination import skeleton_maker
from closure_probe.guards.session import SESSION
from closure_probe.shipping import Deferred
from closure_probe.sizes import format_size
from closure_probe.transport.packer import pack_skeleton
from closure_probe.worker.parcel import Parcel
from closure_probe.worker.relay import start_relay
from closure_probe.worker.tickets import redeem

_PAUSE_SECONDS = 0.25
_MOST_PER_LOOK = 10_000


def skeleton_of(obj: object, decision: Pack, substitute: Substitute | None = None) -> Skeleton:
    """The pickle that was measured. For anything else, the recorded reductions are replayed."""
    first_pass, plan = decision.first_pass, decision.examination.plan
    skeleton, first_pass.skeleton = first_pass.skeleton, None
    if skeleton and skeleton.root is obj and not substitute:
        return skeleton
    maker = skeleton_maker(decision.route, decision.settings, plan, substitute)
    with collector.paused():
        return maker.make(obj, first_pass.record, has_landmarks=True)


def packed(skeleton: Skeleton, decision: Pack, wrapper: object = None) -> Parcel:
    """The skeleton's root as a parcel or, if a `wrapper` around that root is given, the wrapper.

    Packing pins the references and actors in it for the life of this process, as Ray does for any
    code that it pickles.
    """
    plan, settings, route = decision.examination.plan, decision.settings, decision.route
    can_relay = plan.sends_modules and not ray_core.OFFLOADING.why_lost()
    parcel = pack_skeleton(
        skeleton,
        decision.first_pass.record,
        named=decision.examination.named,
        prelude=plan.with_sources(Deferred(start_relay) if can_relay else None),
        wrapper=wrapper,
        pools_small=settings.share,
    )
    if isinstance(decision, Offload):
        is_mapped = settings.copy_on_write and route.maps
    else:
        is_mapped = settings.share and route.is_stored
    if_no_gpu = _no_gpu_message(decision) or parcel.if_no_gpu
    return parcel._replace(is_mapped=is_mapped, if_no_gpu=if_no_gpu)


def enclosed(obj: object, decision: Pack) -> Callable[[], Any]:
    """A parcel to go inside something that Ray stores. Its references last exactly as long.

    It refers to the memory of `obj`, so Ray must pickle it before that changes.
    """
    skeleton = skeleton_of(obj, decision)
    with ray_core.unpinned_refs() as refs:
        parcel = packed(skeleton, decision)
    return cast(Callable[[], Any], parcel._replace(refs=refs))


def check_gpus(granted: float | None, decision: Pack, runtime_env: Any = None) -> None:
    """Refuse CUDA tensors where workers surely have no GPU. Elsewhere a worker says so itself."""
    message = _no_gpu_message(decision) if granted == 0 else None
    if message and ray_core.hides_unassigned_gpus(runtime_env):
        raise ClosureProbeError(message, decision.report)


def _no_gpu_message(decision: Pack) -> str | None:
    for finding in decision.examination.findings_on_code:
        if finding.code == "cuda-tensor":
            subject = decision.report.subject
            return printable(f"The {subject} has no GPU for {finding.path}. {finding.fix}")
    return None


class Payload:
    """A parcel that waits for workers. Offloaded, it is in the store from `put` until `close`.

    Plain Ray keeps exported code until the job ends, and programs count on that in ways that no
    driver can see: Ray reruns a task whose result was lost, or the user runs a trainable's name
    again. So if Ray accepts the size, `archive` copies the parcel into Ray's table of functions
    before it is freed. A parcel that is not offloaded is inside its ticket, and needs none of this.
    """

    def __init__(self, decision: Pack, label: str | None = None) -> None:
        """In the archive, a payload replaces any earlier one with the same `label`."""
        # Not the decision itself: it holds the user's objects, and we may be kept for good.
        self._report, self._route = decision.report, decision.route
        self._label, self._serial = label, uuid.uuid4().hex
        self._ref: Any = None
        self._sizes = 0, 0, 0
        self._lock = threading.Lock()
        self.is_offloaded = isinstance(decision, Offload)
        self.lasts_for_job = not self.is_offloaded

    def __enter__(self) -> Payload:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def put(self, parcel: Parcel) -> bytes:
        """Store `parcel`, and return its ticket, which does not keep it stored."""
        import ray

        if not self.is_offloaded:
            return pickle.dumps(Deferred(cast(Any, parcel)), protocol=5)
        if self._label:
            ray_archive.write(self._address(), b"")  # or each worker would fetch the old one
        try:
            self._ref = ray.put(parcel)
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise ClosureTooLargeError(
                f"it needs {format_size(parcel.nbytes)}, and neither this node's object store nor "
                "the disk behind that has room. Raise object_store_memory in ray.init(), or "
                "--object-store-memory in `ray start`.",
                self._report,
            ) from error
        self._sizes = parcel.nbytes, *parcel.gpu_bytes()
        return self._ticket()

    def announce(self, *others: Payload) -> None:
        """Log what moved, once nothing more can go wrong. `others` have the rest of its report."""
        if self.is_offloaded:
            sizes = (payload._sizes for payload in (self, *others))
            notices.log_moved(self._report, *map(sum, zip(*sizes, strict=True)))

    def archive(self) -> bool:
        """Make the payload last for the job, if Ray accepts its size. Return whether it does."""
        import ray

        with self._lock:
            is_accepted = self._route.accepts(self._report.total_bytes)
            if not self.lasts_for_job and self._ref and is_accepted:
                data = io.BytesIO()
                data.write(self._serial.encode())
                pickle.dump(ray.get(self._ref), data, protocol=5)
                ray_archive.write(self._address(), data.getvalue())
                self.lasts_for_job = True
        return self.lasts_for_job

    def close(self) -> None:
        """Free the stored parcel now, even though a traceback may still hold this `Payload`."""
        self._ref = None

    def _address(self) -> ray_archive.Address:
        return ray_archive.address_for(self._label or self._serial)

    def _ticket(self) -> bytes:
        from ray import cloudpickle

        subject = self._report.subject
        if_gone = (
            f"closure_probe offloaded this {subject}, and its data is no longer in the "
            f"object store. Submit the {subject} itself again."
        )
        with ray_core.unpinned_refs():
            ref = cloudpickle.dumps(self._ref)
        return pickle.dumps(Deferred(redeem, ref, self._address(), self._serial.encode(), if_gone))


class Stored(Protocol):
    """What `PendingCalls` needs of a `Payload`."""

    lasts_for_job: bool

    def archive(self) -> bool: ...

    def close(self) -> None: ...


class PendingCalls:
    """Holds a payload until its remote function or class is gone, and all calls of that are over.

    Passing the payload as an argument would have Ray do this. But that slows every call, and Ray
    does not keep an actor's arguments for its restarts. So one thread reviews all pending calls a
    few times a second. It watches a task through its first result, which is therefore held until
    the next review.
    """

    def __init__(self, payload: Stored, holder: object) -> None:
        self.payload, self.job = payload, ray_remote.current_job()
        self.is_shared = False
        """Whether something that we cannot watch, such as another process, may need it too."""
        self._holder = weakref.ref(holder)
        self._tasks: collections.deque[Any] = collections.deque()
        self._actors: collections.deque[str] = collections.deque()

    def start(self) -> None:
        """Have the background thread review these calls, and start that thread if none runs."""
        ray_remote.connection_held()  # an older Ray must have that lock before it can shut down
        with SESSION.lock:
            SESSION.pending_calls.append(self)
            if len(SESSION.pending_calls) == 1:
                threading.Thread(target=_review_all, name="closure_probe", daemon=True).start()

    def add(self, submitted: Any) -> None:
        """Keep the payload until a task or actor has ended.

        `submitted` is what `.remote()` returned.
        """
        import ray

        if type(submitted) is ray.ObjectRef:
            self._tasks.append(submitted)
        elif isinstance(submitted, list):
            self._tasks.append(submitted[0])
        elif ray_remote.is_actor_handle(submitted):
            self._actors.append(ray_remote.actor_id(submitted))
        elif isinstance(submitted, ray.ObjectRefGenerator):
            self._tasks.append(submitted.completed())
        else:
            self.is_shared = True

    def review(self) -> bool:
        """Forget the calls that have ended.

        If nothing needs the payload, free it and return True.
        """
        import ray

        is_idle = self.payload.lasts_for_job or self._holder() is None
        count = min(len(self._tasks), _MOST_PER_LOOK)
        if refs := list({self._tasks.popleft() for _ in range(count)}):
            self._tasks += ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1]
        while is_idle and self._actors and ray_remote.is_dead(self._actors[0]):
            self._actors.popleft()
        if not is_idle or self._tasks or self._actors:
            return False
        if self.payload.archive() or not self.is_shared:
            self.payload.close()
        else:
            SESSION.held_for_good.append(self.payload)
        return True

    def end(self) -> None:
        """Stop noting calls. Nothing reviews them any more, so they would pile up."""
        self._tasks, self._actors = collections.deque(maxlen=0), collections.deque(maxlen=0)


def _review_all() -> None:
    while True:
        time.sleep(_PAUSE_SECONDS)
        over = [calls for calls in SESSION.pending_calls.copy() if _is_over(calls)]
        with SESSION.lock:
            SESSION.pending_calls[:] = [
                calls for calls in SESSION.pending_calls if calls not in over
            ]
            if not SESSION.pending_calls:
                return


def _is_over(calls: PendingCalls) -> bool:
    with ray_remote.connection_held():
        if calls.job != ray_remote.current_job():
            # Dropping a reference while an older Ray shuts down ends the process.
            SESSION.held_for_good.append(calls)
            return True
        try:
            if not calls.review():
                return False
        except Exception as error:
            notices.logger.warning(
                "closure_probe keeps a payload for good: %s", describe_error(error)
            )
            SESSION.held_for_good.append(calls.payload)
        calls.end()
        return True
