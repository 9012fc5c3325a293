"""Carry out a decision on a trainable: make the class that Tune gets in its place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from closure_probe.cluster import gpus
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker.stand_in import make_stand_in
from closure_probe.cluster.worker.traced_class import traced_class
from closure_probe.compat import ray_tune
from closure_probe.submission.decision import Decision, Offload
from closure_probe.submission.settings import Settings


@contextlib.contextmanager
def prepared(trainable: Any, decision: Decision, resources_per_trial: Any = None) -> Iterator[Any]:
    """Yield `trainable` itself, a traced class, or a stand-in whose payload lasts for the block."""
    settings = decision.settings
    if isinstance(decision, Offload):
        real = _as_class(trainable, settings)
        gpus.check_gpus(gpus.per_trial(real, resources_per_trial), decision.report)
        ray_tune.auto_init()
        with contextlib.closing(Payload(real, decision.report)) as payload:
            redeem = payload.redeemer(copy_on_write=settings.copy_on_write)
            stand_in = make_stand_in(real, redeem, copy_on_write=settings.copy_on_write)
            yield ray_tune.named_like(stand_in, trainable)
    elif settings.trace_memory:
        yield ray_tune.named_like(_as_class(trainable, settings), trainable)
    else:
        yield trainable


def _as_class(trainable: Any, settings: Settings) -> type:
    """The class that Tune would make of `trainable`, traced if the settings ask for that."""
    from ray.tune.trainable import wrap_function

    cls: type = trainable if isinstance(trainable, type) else wrap_function(trainable)
    return traced_class(cls) if settings.trace_memory else cls
