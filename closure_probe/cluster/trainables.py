"""Carry out a decision on a trainable: make the class that Tune gets in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.capture.objects.wrappers import stored_parameters
from closure_probe.capture.sizing.skeleton import Skeleton
from closure_probe.cluster import gpus
from closure_probe.cluster.envelope import envelope, loading, packed, skeleton_of
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker.stand_in import make_stand_in, token_of
from closure_probe.cluster.worker.traced_class import traced_class
from closure_probe.compat import ray_core, ray_tune
from closure_probe.submission import failures
from closure_probe.submission.decision import Decision, Offload, Pack, Submit
from closure_probe.transport.worker.parcel import Parcel

Refinement = Callable[[type], type]


@contextlib.contextmanager
def prepared(
    trainable: Any,
    decision: Decision,
    resources_per_trial: Any = None,
    *,
    keeps_name: bool = False,
    configured: Refinement | None = None,
) -> Iterator[Any]:
    """Yield `trainable` itself, a subclass, or a stand-in whose payload lasts for the block.

    Args:
        keeps_name: Tune leaves the result in its registry, from where it can be run again.
        configured: Makes the subclass that fetches what was moved out of the config.
    """
    settings = decision.settings
    refinements: list[Refinement] = [traced_class] if settings.trace_memory else []
    refinements += filter(None, [configured])
    is_only_wrapped = not ray_tune.has_resources_function(trainable)
    if isinstance(decision, Submit) and not refinements:
        with decision.first_pass.lent(whole=is_only_wrapped):
            yield trainable
        return
    real = functools.reduce(lambda cls, refine: refine(cls), refinements, as_class(trainable))
    unpacked = ray_tune.named_like(real, trainable) if refinements else trainable
    if isinstance(decision, Submit):
        with decision.first_pass.lent(whole=is_only_wrapped):
            yield unpacked
        return
    gpus.check_gpus(gpus.per_trial(real, resources_per_trial), decision.examination)
    payload = None
    if isinstance(decision, Offload) or stored_parameters(trainable):
        ray_tune.auto_init()  # that is also when `with_parameters` stores its values
    if isinstance(decision, Offload):
        payload = Payload(decision, ray_tune.name_of(trainable) if keeps_name else None)
    with contextlib.ExitStack() as stored:
        if payload:
            stored.callback(payload.close)
        try:
            ticket = _ticket(
                _parcel(trainable, real, decision, is_original=keeps_name), decision, payload
            )
            loads_late = decision.examination.plan.has_users_repairs
            submitted = ray_tune.named_like(
                make_stand_in(real, ticket, loads_late=loads_late), trainable
            )
            decision.first_pass.forget()
        except Exception as error:
            stored.close()
            failures.pass_unmoved(error, decision.report, decision.route)
            stored.enter_context(decision.first_pass.lent())
            submitted = unpacked
        else:
            if payload:
                payload.announce()
            if keeps_name:
                stored.callback(_retire, submitted, ticket, decision, payload)
        yield submitted


def _parcel(trainable: Any, real: type, decision: Pack, *, is_original: bool) -> Parcel:
    """A parcel that loads as `real`, which is `trainable` or Tune's class around it."""
    root = real if ray_tune.has_resources_function(trainable) else trainable
    skeleton = skeleton_of(root, decision)
    if is_original and _works_on_plain_ray(decision) and decision.first_pass.record.has_users_code:
        skeleton = _of_a_copy(skeleton, decision)
    return packed(skeleton, decision, wrapper=real)


def _of_a_copy(skeleton: Skeleton, decision: Pack) -> Skeleton:
    """Load the trainable here and pickle it again, as Tune does before it sends it to a trial.

    The user's pickling code can tell two round trips from one. If the second fails, one will do.
    """
    from ray import cloudpickle

    try:
        copy = cloudpickle.loads(cloudpickle.dumps(loading(skeleton)))
        return skeleton_of(copy, decision)._replace(root=skeleton.root)
    except Exception:
        return skeleton


def _works_on_plain_ray(decision: Pack) -> bool:
    is_accepted = decision.route.accepts(decision.report.total_bytes)
    return is_accepted and not decision.examination.plan.is_needed


def _ticket(parcel: Parcel, decision: Pack, payload: Payload | None) -> bytes:
    """A pickle that loads as the parcel's class, from `payload` if there is one."""
    if payload is None:
        return envelope(parcel, decision)
    payload.put(parcel)
    return payload.ticket(copy_on_write=decision.settings.copy_on_write)


def _retire(stand_in: type, ticket: bytes, decision: Pack, payload: Payload | None) -> None:
    """After a run, leave the trainable's name to load as the real class, as on plain Ray."""
    if ray_core.is_connected():
        with contextlib.suppress(Exception):  # the run's own outcome matters more
            is_lasting = payload is None or payload.archive()
            if is_lasting and _works_on_plain_ray(decision):
                ray_tune.replace_registered(ray_tune.name_of(stand_in), token_of(stand_in), ticket)


def as_class(trainable: Any) -> type:
    """The class that Tune would make of `trainable`."""
    from ray.tune.trainable import wrap_function

    return trainable if isinstance(trainable, type) else wrap_function(trainable)
