"""Pack an object as a decision says, into a form that any worker can load."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

from closure_probe.cluster.gpus import no_gpu_message
from closure_probe.cluster.worker import relay, ticket
from closure_probe.cluster.worker.enclosure import enclosure_class
from closure_probe.compat import ray_archive, ray_core
from closure_probe.compat.picklers import by_value, pickler_class
from closure_probe.repair import deferred
from closure_probe.repair.deferred import Deferred, after
from closure_probe.submission.decision import Pack
from closure_probe.transport.packer import Substitute, pack
from closure_probe.transport.worker import BY_VALUE
from closure_probe.transport.worker.parcel import Parcel


def envelope(obj: object, decision: Pack, substitute: Substitute | None = None) -> bytes:
    """A pickle that loads as `obj`. It has all the data inside, and needs no object store."""
    plain = packed(obj, decision, substitute).to_plain()
    return with_worker_code(Deferred(ticket.unpack, plain, if_no_gpu(decision)))


def enclosed(obj: object, decision: Pack) -> Callable[[], Any]:
    """A function that returns `obj` in a worker, for Ray to store or send in its place.

    It refers to the memory of `obj`, so Ray must pickle it before that changes.
    """
    with ray_core.unpinned_refs() as refs:
        plain = packed(obj, decision).to_plain()
    maps = decision.settings.share and decision.route.is_stored
    unpack = functools.partial(ticket.unpack, if_no_gpu=if_no_gpu(decision), maps=maps)
    return enclosure_class()(with_worker_code(unpack), plain, refs)


def packed(obj: object, decision: Pack, substitute: Substitute | None = None) -> Parcel:
    plan, named = decision.examination.plan, decision.examination.named
    changes = plan if plan.changes_anything or plan.twins else None
    if plan.sends_modules and not ray_archive.OFFLOADING.why_lost():
        obj = after(Deferred(pickle.loads, with_worker_code(Deferred(relay.start))), obj)
    whole, shares = plan.with_sources(obj), decision.settings.share
    return pack(whole, pickler_class(), substitute, changes, named, pools_small=shares)


def with_worker_code(obj: Any) -> bytes:
    """Pickle `obj` along with the code that it needs, for workers that lack this package."""
    from ray import cloudpickle

    with by_value(*BY_VALUE, ticket, relay, deferred, ray_archive, ray_core):
        return bytes(cloudpickle.dumps(obj))


def if_no_gpu(decision: Pack) -> str:
    return no_gpu_message(decision.examination) or "No GPU is here for its CUDA tensors."
