"""Bring each traced trial's trace to the driver, apart from the trial's results."""

from __future__ import annotations

import contextlib
import logging
import pickle
from collections.abc import Iterator
from typing import Any

from closure_probe.compat import ray_archive, ray_core
from closure_probe.errors import describe_error
from closure_probe.guards import notices
from closure_probe.guards.session import SESSION
from closure_probe.step import trials
from closure_probe.step.trials import TracedTrial, Tracer

logger = logging.getLogger("closure_probe")


def leave(trial_id: str, tracer: Tracer) -> None:
    """In the worker, store the trace. Of a trial that was paused, the highest peak is kept."""
    try:
        (trace, card), earlier = tracer.outcome(), _read(trial_id)
        if not earlier or trace.failure or trace.peak_bytes >= earlier[0].peak_bytes:
            ray_archive.write(_address(trial_id), pickle.dumps((trace, card)))
    except Exception as error:  # the trial's own outcome matters more
        logger.warning("This trial leaves no trace: %s", describe_error(error))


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
            _hand_over(started)


def _hand_over(started: dict[str, Any]) -> None:
    found, card = [], None
    for trial_id, trial in started.items():
        if outcome := _read(trial_id):
            ray_archive.write(_address(trial_id), b"")
            trace, card = outcome[0], outcome[1] or card
            ran_out = trace.failure is not None
            found.append(TracedTrial(trial_id, trial.config, trace.peak_bytes, ran_out, trace))
    if found:
        for watch in SESSION.own_watches():
            watch.trials.extend(found)
        notices.log(trials.summary(found, card))


def _read(trial_id: str) -> Any:
    return (data := ray_archive.read(_address(trial_id))) and pickle.loads(data)


def _address(trial_id: str) -> ray_archive.Address:
    return ray_archive.address_for(f"trace of {trial_id}")
