"""Pack an object as a decision says, into a form that any worker can load."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.skeleton import Skeleton, Substitute
from closure_probe.cluster.gpus import no_gpu_message
from closure_probe.cluster.worker import relay, ticket
from closure_probe.cluster.worker.enclosure import enclosure_class
from closure_probe.compat import ray_archive, ray_core
from closure_probe.compat.picklers import by_value
from closure_probe.measuring.examination import skeleton_maker
from closure_probe.repair import deferred
from closure_probe.repair.deferred import Deferred
from closure_probe.submission.decision import Pack
from closure_probe.transport.packer import pack_skeleton
from closure_probe.transport.worker import BY_VALUE
from closure_probe.transport.worker.parcel import Parcel


def envelope(parcel: Parcel, decision: Pack) -> bytes:
    """A pickle that loads as the parcel's object. It has the data, and needs no object store."""
    plain = parcel.to_plain()
    return with_worker_code(Deferred(ticket.unpack, plain, if_no_gpu(decision)))


def enclosed(obj: object, decision: Pack) -> Callable[[], Any]:
    """A function that returns `obj` in a worker, for Ray to store or send in its place.

    It refers to the memory of `obj`, so Ray must pickle it before that changes.
    """
    skeleton = skeleton_of(obj, decision)
    with ray_core.unpinned_refs() as refs:
        plain = packed(skeleton, decision).to_plain()
    maps = decision.settings.share and decision.route.is_stored
    unpack = functools.partial(ticket.unpack, if_no_gpu=if_no_gpu(decision), maps=maps)
    return enclosure_class()(with_worker_code(unpack), plain, refs)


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
    """The skeleton's root as a parcel or, if a `wrapper` around that root is given, the wrapper."""
    plan, relaying = decision.examination.plan, None
    if plan.sends_modules and not ray_archive.OFFLOADING.why_lost():
        relaying = Deferred(pickle.loads, with_worker_code(Deferred(relay.start)))
    return pack_skeleton(
        skeleton,
        decision.first_pass.record,
        named=decision.examination.named,
        prelude=plan.with_sources(relaying),
        wrapper=wrapper,
        pools_small=decision.settings.share,
    )


def loading(skeleton: Skeleton) -> Deferred:
    """What loads as the skeleton's root, once Ray's pickler has written it with its gaps."""
    load, args = skeleton.reduction()
    return Deferred(load, *args)


def with_worker_code(obj: Any) -> bytes:
    """Pickle `obj` along with the code that it needs, for workers that lack this package."""
    from ray import cloudpickle

    with by_value(*BY_VALUE, ticket, relay, deferred, ray_archive, ray_core):
        return bytes(cloudpickle.dumps(obj))


def if_no_gpu(decision: Pack) -> str:
    return no_gpu_message(decision.examination) or "No GPU is here for its CUDA tensors."
