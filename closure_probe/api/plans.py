"""`plan_search`: the memory of a whole search, from the unchanged trainable."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from closure_probe.cluster import hooks
from closure_probe.guards.session import SESSION, Watch
from closure_probe.predict.plan import Plan
from closure_probe.settings import Settings


def plan_search(
    trainable: Any,
    param_space: Mapping[str, Any],
    *,
    resources_per_trial: Any = None,
    scheduler: Any = None,
    search_alg: Any = None,
    time_limit: float = 60,
    total_time: float = 300,
) -> Plan:
    """Predict the memory of every config in a search, from short runs at a few small configs.

    The trainable runs in a Ray worker, with short loops, for a few reports. Once it trains, it
    cannot change your files, but other side effects do happen. An open guard's settings apply.

    Args:
        trainable: Anything that `tune.run` takes, or a Trainer of Ray Train.
        param_space: Its search space. For a Trainer, that is under "train_loop_config".
        resources_per_trial: As for `tune.run`, if the trainable has no resources of its own.
        scheduler: As for `tune.run`. What PBT and PB2 can mutate is part of the space.
        search_alg: As for `tune.run`. So is a space that the searcher holds.
        time_limit: The seconds that one run may take.
        total_time: The seconds after which the plan is returned as far as it has got.
    """
    if not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict, not {type(param_space).__name__}.")
    for name, seconds in {"time_limit": time_limit, "total_time": total_time}.items():
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}.")
    is_guarded = any(watch.settings for watch in SESSION.watches)
    own_guard = hooks.watched(Watch(Settings(), lambda report: None))
    with contextlib.nullcontext() if is_guarded else own_guard:
        from closure_probe.cluster import planning  # it needs NumPy, which comes with Tune

        search = planning.Search(
            trainable, dict(param_space), resources_per_trial, scheduler, search_alg
        )
        return planning.plan(search, time_limit, total_time)
