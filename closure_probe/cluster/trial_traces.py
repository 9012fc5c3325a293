"""Bring the trace of each trial and Train worker to the driver, apart from their results."""

from __future__ import annotations

import contextlib
import logging
import pickle
import uuid
from collections.abc import Iterator
from typing import Any

from closure_probe.cluster.trainables import asked_resources
from closure_probe.compat import ray_archive, ray_core
from closure_probe.errors import describe_error
from closure_probe.guards import notices
from closure_probe.guards.session import SESSION
from closure_probe.step import trials
from closure_probe.step.packing import Resources
from closure_probe.step.trials import Outcome, TracedTrial, Tracer

logger = logging.getLogger("closure_probe")


_of_own_workers: list[tuple[str, Outcome]] = []
"""In a trial that runs Train, what its workers have left. The trial passes that on."""


def leave(name: str, tracer: Tracer, trainable: object = None) -> None:
    """In the worker, store the trace. Of a trial that was paused, the highest peak is kept."""
    try:
        outcome, earlier = tracer.outcome(trainable), _read(name)
        workers = [*(earlier.workers if earlier else ()), *_of_own_workers]
        _of_own_workers.clear()
        trace = outcome.trace
        if earlier and not trace.failure and trace.peak_bytes < earlier.trace.peak_bytes:
            outcome = earlier
        ray_archive.write(_address(name), pickle.dumps(outcome._replace(workers=workers)))
    except Exception as error:  # the trial's own outcome matters more
        logger.warning("This trial leaves no trace: %s", describe_error(error))


def leave_as_worker(run: str, tracer: Tracer) -> None:
    from ray import train

    leave(f"{run} {train.get_context().get_world_rank()}", tracer)


@contextlib.contextmanager
def collected_from_workers(count: int, config: Any) -> Iterator[str]:
    """Yield a name for a run of Train, and then give the guards the traces of its workers."""
    run = uuid.uuid4().hex
    try:
        yield run
    finally:
        if ray_core.is_connected():
            found = [(f"worker {n}", left) for n in range(count) if (left := _take(f"{run} {n}"))]
            if ray_archive.is_worker():
                _of_own_workers.extend(found)
            _hand_over([(name, config or {}, outcome) for name, outcome in found], None)


@contextlib.contextmanager
def collected(options: dict[str, Any]) -> Iterator[None]:
    """Give the guards the traces of the run that has these `options`, even if it raises."""
    from ray.tune import Callback

    started: dict[str, Any] = {}

    class TrialCallback(Callback):  # type: ignore[misc]
        def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            started[trial.trial_id] = trial

    options["callbacks"] = [*(options.get("callbacks") or ()), TrialCallback()]
    try:
        yield
    finally:
        if ray_core.is_connected():
            found = [entry for trial in started.values() for entry in _of_trial(trial)]
            asked = (trial.placement_group_factory for trial in started.values())
            _hand_over(found, asked_resources(next(asked, None)))


def _of_trial(trial: Any) -> Iterator[tuple[str, Any, Outcome]]:
    if outcome := _take(trial.trial_id):
        if outcome.trace.peak_bytes or outcome.trace.failure or not outcome.workers:
            yield trial.trial_id, trial.config, outcome
        for name, of_worker in outcome.workers:
            yield f"{trial.trial_id} {name}", trial.config, of_worker


def _hand_over(found: list[tuple[str, Any, Outcome]], resources: Resources | None) -> None:
    """Without `resources`, there is no advice on sharing a card."""
    traced = [
        TracedTrial(name, config, left.trace.peak_bytes, bool(left.trace.failure), left.trace)
        for name, config, left in found
    ]
    if traced:
        for watch in SESSION.own_watches():
            watch.trials.extend(traced)
        card = max(outcome.card_bytes or 0 for *_, outcome in found) if resources else None
        notices.log(trials.summary(traced, card, resources or {}))


def _take(name: str) -> Outcome | None:
    if outcome := _read(name):
        ray_archive.write(_address(name), b"")
    return outcome


def _read(name: str) -> Outcome | None:
    return pickle.loads(data) if (data := ray_archive.read(_address(name))) else None


def _address(name: str) -> ray_archive.Address:
    return ray_archive.address_for(f"trace of {name}")
