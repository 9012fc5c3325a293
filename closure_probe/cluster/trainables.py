"""Carry out a decision on a trainable: make the class that Tune gets in its place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from closure_probe.cluster import gpus
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker.stand_in import make_stand_in
from closure_probe.cluster.worker.traced_class import traced_class
from closure_probe.compat import ray_core, ray_tune
from closure_probe.submission import failures
from closure_probe.submission.decision import Decision, Offload
from closure_probe.submission.settings import Settings


@contextlib.contextmanager
def prepared(
    trainable: Any, decision: Decision, resources_per_trial: Any = None, *, keeps_name: bool = False
) -> Iterator[Any]:
    """Yield `trainable` itself, a traced class, or a stand-in whose payload lasts for the block.

    With `keeps_name`, Tune leaves the result in its registry, from where it can be run again.
    """
    if not isinstance(decision, Offload):
        yield _traced(trainable) if decision.settings.trace_memory else trainable
        return
    real = _as_class(trainable, decision.settings)
    gpus.check_gpus(gpus.per_trial(real, resources_per_trial), decision.report)
    ray_tune.auto_init()
    label = ray_tune.name_of(trainable) if keeps_name else None
    with contextlib.closing(Payload(decision, label)) as payload:
        try:
            submitted = ray_tune.named_like(_stand_in(real, decision.settings, payload), trainable)
        except Exception as error:
            payload.close()
            failures.pass_unmoved(error, decision.report, decision.route)
            submitted = _traced(trainable) if decision.settings.trace_memory else trainable
        try:
            yield submitted
        finally:
            if keeps_name and ray_core.is_connected():
                with contextlib.suppress(Exception):  # the run's own outcome matters more
                    payload.archive()


def _stand_in(real: type, settings: Settings, payload: Payload) -> type:
    payload.put(real, pins_refs=False)
    ticket = payload.ticket(copy_on_write=settings.copy_on_write)
    stand_in = make_stand_in(real, ticket, copy_on_write=settings.copy_on_write)
    payload.announce()
    return stand_in


def _traced(trainable: Any) -> Any:
    return ray_tune.named_like(_as_class(trainable, Settings(trace_memory=True)), trainable)


def _as_class(trainable: Any, settings: Settings) -> type:
    """The class that Tune would make of `trainable`, traced if the settings ask for that."""
    from ray.tune.trainable import wrap_function

    cls: type = trainable if isinstance(trainable, type) else wrap_function(trainable)
    return traced_class(cls) if settings.trace_memory else cls
