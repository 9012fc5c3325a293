"""Move a trainable to the object store, and make the stand-in that Ray gets for it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from ray.tune.trainable import wrap_function

from closure_probe import paths
from closure_probe.cluster import gpus
from closure_probe.cluster.stand_in import make_stand_in
from closure_probe.cluster.store import Payload
from closure_probe.private import ray_internals
from closure_probe.render.text import printable
from closure_probe.report import Report
from closure_probe.sizes import format_size

logger = logging.getLogger("closure_probe")

_NAMED_CULPRITS = 6


def as_class(trainable: Any) -> type:
    """The class that Tune would make of `trainable`."""
    cls: type = trainable if isinstance(trainable, type) else wrap_function(trainable)
    return cls


@contextlib.contextmanager
def offloaded(trainable: Any, report: Report, *, copy_on_write: bool) -> Iterator[type]:
    """Yield a stand-in, whose payload is in the store until the block ends."""
    real = as_class(trainable)
    ray_internals.auto_init()
    with contextlib.closing(Payload(real, report)) as payload:
        without_gpu = gpus.no_gpu_message(report) or "The trial has no GPU for its CUDA tensors."
        stand_in = make_stand_in(
            real, payload.ticket, copy_on_write=copy_on_write, without_gpu=without_gpu
        )
        ray_internals.name_like(stand_in, trainable)
        logger.warning("%s", _what_moved(report, payload.nbytes))
        yield stand_in


def _what_moved(report: Report, stored: int) -> str:
    moved = [node for node in report.culprits if not paths.is_within(node.path, "param_space")]
    names = [f"{paths.shorten(n.path, 60)} ({format_size(n.bytes)})" for n in moved]
    if len(names) > _NAMED_CULPRITS:
        names[_NAMED_CULPRITS:] = ["..."]
    line = f"closure_probe moved {report.name} to the object store, where it takes "
    return printable(f"{line}{format_size(stored)}{': ' if names else ''}{', '.join(names)}")
