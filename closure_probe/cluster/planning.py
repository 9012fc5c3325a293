"""Make a search's plan in one Ray worker, which has the resources of a trial.

The worker loads the trainable anew for each sample run. It runs them on a thread, as Tune does, and
meanwhile tells the driver of each, so that the driver can show progress and end one that hangs.
"""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import pickle
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.objects.wrappers import carrier, layers
from closure_probe.cluster import trainables
from closure_probe.cluster.entry_point import with_obstacles
from closure_probe.cluster.payloads import Payload, packed, skeleton_of
from closure_probe.cluster.search_keys import Space
from closure_probe.cluster.trainables import original_of
from closure_probe.cluster.tune import is_trainable, looked_up
from closure_probe.compat import ray_tune
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.guards.decision import Pack, decide
from closure_probe.predict.plan import Fitted, Plan, Values
from closure_probe.predict.planner import fit_search
from closure_probe.predict.sample_runs import TrialRun
from closure_probe.routes import TRAINABLE
from closure_probe.step.trace import require_torch

_QUIET_SECONDS, _START_SECONDS = 5, 60

logger = logging.getLogger("closure_probe")


def plan(given: Any, param_space: dict[str, Any], resources: Any, time_limit: float) -> Plan:
    """`resources` are those of `resources_per_trial`. A guard must be open."""
    import ray

    trainable = original_of(found := looked_up(given)) or found
    if not is_trainable(trainable):
        kind = type(given).__name__
        raise TypeError(f"plan_search takes a function, a Trainable class or a name, not a {kind}.")
    space, cls = Space(param_space), trainables.as_class(trainable)
    options = _actor_options(cls.default_resource_request(space.config({})) or resources)
    ray_tune.auto_init()
    with contextlib.ExitStack() as stored:
        code = _ticket(trainable, cls, stored, owner=trainable)
        carried = carrier({"param_space": param_space})
        data = _ticket(carried, carrier({"space": space}), stored, owner=trainable)
        planner = ray.remote(**options)(_Planner).remote()
        stored.callback(ray.kill, planner)
        return Plan(space.varying, _outcome(planner.plan.remote(code, data), time_limit, options))


class _Planner:
    """An actor, because a task's worker could stay alive afterwards, and keep its GPU memory."""

    def plan(self, code: bytes, data: bytes) -> Iterator[str | Fitted]:
        yield from _plan_here(code, data)


def _actor_options(resources: Any) -> dict[str, Any]:
    asked = {"cpu": 1, **trainables.own_resources(resources)}
    asked.update(asked.pop("custom_resources", {}))
    names = {"cpu": "num_cpus", "gpu": "num_gpus", "memory": "memory"}
    own = {names[name.lower()]: amount for name, amount in asked.items() if name.lower() in names}
    return own | {"resources": {n: amount for n, amount in asked.items() if n.lower() not in names}}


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


def _outcome(stream: Any, time_limit: float, options: dict[str, Any]) -> Fitted:
    """Wait for the worker's result. Each text before it is a config that starts to run."""
    import ray

    running, count, told_at = None, 0, time.monotonic()
    while True:
        patience = time_limit if running else time_limit + _START_SECONDS
        if not ray.wait([stream], timeout=patience)[0]:
            raise ClosureProbeError(
                f"The trainable did not step a torch optimizer twice within {time_limit:g} s, "
                f"with {running}. If it only needs longer, raise time_limit=."
                if running
                else f"No worker took up the plan. Does the cluster have {options} free?"
            )
        try:
            message = ray.get(next(stream))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ClosureProbeError):
                raise error.cause from error
            raise
        if isinstance(message, Fitted):
            return message
        running, count = printable(message), count + 1
        if is_due := time.monotonic() - told_at > _QUIET_SECONDS or count == 1:
            told_at = time.monotonic()
        level = logging.WARNING if is_due else logging.INFO
        logger.log(level, "closure_probe is planning: run %d, with %s", count, running)


def _plan_here(code: bytes, data: bytes) -> Iterator[str | Fitted]:
    require_torch("plan_search")
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    keys = pickle.loads(data)()["space"].varying

    def run_at(values: Values) -> TrialRun:
        said = ", ".join(f"{key.name} {key.spelled(values[key.name])}" for key in keys)
        messages.put(said or "its one config")
        cls, config = pickle.loads(code), pickle.loads(data)()["space"].config(values)
        try:
            return TrialRun(lambda _: _run_trial(cls, config), layers(cls)[-1])
        except KeyError as error:
            raise ClosureProbeError(
                f"The trainable raised {describe_error(error)}. Does param_space lack that key?"
            ) from error
        finally:
            if not gc.get_freeze_count():  # or each run's collection would go through all of torch
                gc.collect()
                gc.freeze()

    def work() -> None:
        try:
            messages.put(fit_search(keys, run_at))
        except BaseException as error:
            messages.put(error)

    with tempfile.TemporaryDirectory() as folder, ray_tune.idle_session(folder):
        os.chdir(folder)  # as Tune does, so that no file lands beside the user's
        threading.Thread(target=work, daemon=True).start()
        while type(message := messages.get()) is str:
            yield message
    if isinstance(message, BaseException):
        raise message
    yield message


def _run_trial(cls: Any, config: dict[str, Any]) -> None:
    if hasattr(cls, ray_tune.RUN_FUNCTION):
        getattr(cls, ray_tune.RUN_FUNCTION)(object.__new__(cls), config)
        return
    trainable = cls(config)
    while not trainable.step().get("done"):
        pass
