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
    time_limit: float = 60,
) -> Plan:
    """Predict the memory of every config in a search, from short runs at a few small configs.

    The trainable runs in a Ray worker, until its second optimizer step. `tune.report` does nothing
    there, but its other side effects do happen. The settings of an open guard apply.

    Args:
        trainable: Anything that `tune.run` takes.
        param_space: Its search space.
        resources_per_trial: As for `tune.run`, if the trainable has no resources of its own.
        time_limit: The seconds that one run may take.
    """
    if not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict, not {type(param_space).__name__}.")
    if not isinstance(time_limit, int | float) or not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    is_guarded = any(watch.settings for watch in SESSION.watches)
    own_guard = hooks.watched(Watch(Settings(), lambda report: None))
    with contextlib.nullcontext() if is_guarded else own_guard:
        from closure_probe.cluster import planning  # it needs NumPy, which comes with Tune

        return planning.plan(trainable, dict(param_space), resources_per_trial, time_limit)
