"""Carry out a decision on a trainable: make the class that Tune gets in its place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.capture.objects.wrappers import stored_parameters
from closure_probe.cluster import gpus
from closure_probe.cluster.envelope import envelope
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker.stand_in import make_stand_in
from closure_probe.cluster.worker.traced_class import traced_class
from closure_probe.compat import ray_core, ray_tune
from closure_probe.submission import failures
from closure_probe.submission.decision import Decision, Offload, Pack, Submit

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
    if isinstance(decision, Submit) and not refinements:
        yield trainable
        return
    real = functools.reduce(lambda cls, refine: refine(cls), refinements, as_class(trainable))
    unpacked = ray_tune.named_like(real, trainable) if refinements else trainable
    if isinstance(decision, Submit):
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
            submitted = ray_tune.named_like(_stand_in(real, decision, payload), trainable)
        except Exception as error:
            stored.close()
            failures.pass_unmoved(error, decision.report, decision.route)
            submitted = unpacked
        if payload and keeps_name:
            stored.callback(_archive, payload)
        yield submitted


def _stand_in(real: type, decision: Pack, payload: Payload | None) -> type:
    loads_late = decision.examination.plan.has_users_repairs
    if payload is None:
        return make_stand_in(real, envelope(real, decision), loads_late=loads_late)
    payload.put(real)
    ticket = payload.ticket(copy_on_write=decision.settings.copy_on_write)
    stand_in = make_stand_in(real, ticket, loads_late=loads_late)
    payload.announce()
    return stand_in


def _archive(payload: Payload) -> None:
    if ray_core.is_connected():
        with contextlib.suppress(Exception):  # the run's own outcome matters more
            payload.archive()


def as_class(trainable: Any) -> type:
    """The class that Tune would make of `trainable`."""
    from ray.tune.trainable import wrap_function

    return trainable if isinstance(trainable, type) else wrap_function(trainable)
