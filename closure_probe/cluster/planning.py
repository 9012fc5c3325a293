"""Make a search's plan in one Ray worker, which has the resources of a trial.

The worker, in `planning_worker.py`, tells of each run as it starts, and sends the plan each time
that it has grown. So the driver can show progress, end a run that hangs, and answer in time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from typing import Any, NamedTuple

from closure_probe.capture.objects.wrappers import carrier
from closure_probe.cluster import planning_worker, trainables
from closure_probe.cluster.entry_point import with_obstacles
from closure_probe.cluster.payloads import Payload, packed, skeleton_of
from closure_probe.cluster.search_keys import Space
from closure_probe.cluster.search_spaces import has_search
from closure_probe.cluster.trainables import original_of
from closure_probe.cluster.tune import is_trainable, looked_up
from closure_probe.compat import ray_core, ray_searchers, ray_train, ray_tune
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.guards.decision import Pack, decide
from closure_probe.predict.plan import Fitted, Plan, Request
from closure_probe.routes import TRAINABLE

_QUIET_SECONDS, _START_SECONDS = 5, 60

logger = logging.getLogger("closure_probe")


class Search(NamedTuple):
    """The arguments of `tune.run` that decide what trials there can be."""

    trainable: Any
    param_space: dict[str, Any]
    resources_per_trial: Any
    scheduler: Any
    search_alg: Any


def plan(search: Search, time_limit: float, total_time: float) -> Plan:
    """A guard must be open."""
    clock, space = _Clock(time_limit, total_time), _space(search)
    trainable, request = _trainable_and_request(search, space)
    ray_tune.auto_init()
    with contextlib.ExitStack() as stored:
        code = _ticket(trainable, trainables.as_class(trainable), stored, owner=trainable)
        carried = carrier({"param_space": search.param_space})
        data = _ticket(carried, carrier({"space": space}), stored, owner=trainable)
        outcome = _in_a_worker(code, data, request, clock)
        if isinstance(outcome, Request):  # the trainable runs Train, whose workers ask for others
            request, outcome = outcome, _in_a_worker(code, data, outcome, clock)
    assert isinstance(outcome, Fitted)
    if not outcome.doubt and ray_searchers.has_own_exploration(search.scheduler):
        doubt = "the scheduler's custom_explore_fn may give keys any value"
        outcome = dataclasses.replace(outcome, doubt=doubt)
    return Plan(space.varying, outcome, request)


def _space(search: Search) -> Space:
    param_space = dict(search.param_space)
    if dataclasses.is_dataclass(scaling := param_space.get("scaling_config")):
        param_space["scaling_config"] = dict(vars(scaling))  # a `Tuner` searches its fields too
    is_searched = has_search(param_space)
    try:
        beside = [
            *ray_searchers.of_searcher(search.search_alg, has_param_space=is_searched),
            *ray_searchers.of_scheduler(search.scheduler),
        ]
    except ray_searchers.Unreadable as error:
        raise ClosureProbeError(
            f"The search space of {error} cannot be read, so there is no verdict. For the plan, "
            "give that space as param_space, in Tune's own terms."
        ) from None
    return Space(param_space, beside)


def _trainable_and_request(search: Search, space: Space) -> tuple[Any, Request]:
    if ray_train.is_trainer(given := search.trainable):
        job = planning_worker.TrainJob.of(given)
        return job.as_trainable(), job.under(space.config({})).request
    trainable = original_of(found := looked_up(given)) or found
    if not is_trainable(trainable):
        raise TypeError(
            "plan_search takes a function, a Trainable class, a name or a Trainer, not a "
            f"{type(given).__name__}."
        )
    own = trainables.as_class(trainable).default_resource_request(space.config({}))
    resources = own or search.resources_per_trial
    has_workers = len(getattr(resources, "bundles", ())) > 1
    return trainable, Request(trainables.asked_resources(resources), has_workers=has_workers)


def _ticket(measured: Any, sent: Any, stored: contextlib.ExitStack, owner: Any) -> bytes:
    """A pickle that loads as `sent`, which is repaired and offloaded as `measured` would be."""
    from ray import cloudpickle

    decision = decide(measured, with_obstacles(TRAINABLE, ray_tune.PACKING), owner=owner)
    if not isinstance(decision, Pack):
        with decision.first_pass.lent():
            return bytes(cloudpickle.dumps(sent))
    payload = stored.enter_context(Payload(decision))
    ticket = payload.put(packed(skeleton_of(sent, decision), decision))
    decision.first_pass.forget()
    payload.announce()
    return ticket


class _Clock:
    def __init__(self, time_limit: float, total_time: float) -> None:
        self.time_limit, self.total_time = time_limit, total_time
        self._deadline = time.monotonic() + total_time

    @property
    def left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _in_a_worker(code: bytes, data: bytes, request: Request, clock: _Clock) -> Fitted | Request:
    import ray

    options = _actor_options(request)
    lacks_gpu = bool(request.gpus and not options.get("num_gpus"))
    planner = ray.remote(**options)(planning_worker.Planner).remote()
    try:
        stream = planner.plan.remote(code, data, request, lacks_gpu, clock.time_limit * 0.8)
        return _outcome(stream, clock, options)
    finally:
        ray.kill(planner)


def _actor_options(request: Request) -> dict[str, Any]:
    """A trial's resources, as far as this cluster has them. It may be a laptop's."""
    import ray

    asked, there = dict(request.resources), ray.cluster_resources()
    options = {
        "num_cpus": min(asked.pop("cpu", 0), there.get("CPU", 0)),
        "num_gpus": asked.pop("gpu", 0),
    }
    if options["num_gpus"] and not ray_core.can_get_gpu():
        return {**options, "num_gpus": 0}
    if memory := asked.pop("memory", None):
        options["memory"] = memory
    return {**options, "resources": asked}


def _outcome(stream: Any, clock: _Clock, options: dict[str, Any]) -> Fitted | Request:
    """Wait for the worker's result. Each text before it is a run that starts."""
    import ray

    running, fitted, told_at = None, None, None
    while not fitted or fitted.unfinished:
        patience = clock.time_limit if running else clock.time_limit + _START_SECONDS
        if not clock.left or not ray.wait([stream], timeout=min(patience, clock.left))[0]:
            return _cut_short(fitted, _why_late(running, clock, options))
        try:
            message = ray.get(next(stream))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            if fitted:
                said = describe_error(cause).partition("\n")[0]
                return _cut_short(fitted, f"{running} raised {said}")
            if isinstance(cause, ClosureProbeError):
                raise cause from error
            raise
        if isinstance(message, Request):
            return message
        if isinstance(message, Fitted):
            fitted = message
            continue
        running = printable(message)
        if is_due := told_at is None or time.monotonic() - told_at > _QUIET_SECONDS:
            told_at = time.monotonic()
        logger.log(
            logging.WARNING if is_due else logging.INFO, "closure_probe is planning: %s", running
        )
    return fitted


def _why_late(running: str | None, clock: _Clock, options: dict[str, Any]) -> str:
    if not running:
        return f"no worker took up the plan in time. Does the cluster have {options} free?"
    if clock.left:
        return (
            f"the trainable did not step a torch optimizer twice within {clock.time_limit:g} s, "
            f"or hung later, in {running}. If it only needs longer, raise time_limit="
        )
    return f"the {clock.total_time:g} s of total_time= ran out in {running}"


def _cut_short(fitted: Fitted | None, reason: str) -> Fitted:
    if fitted is None:
        raise ClosureProbeError(f"There is no plan, because {reason}")
    rest = f"{fitted.unfinished}, because {reason}"
    return dataclasses.replace(fitted, doubt=f"{fitted.doubt}; {rest}" if fitted.doubt else rest)
