"""The values that are given to `tune.with_parameters`."""

from __future__ import annotations

import math
import operator
import pickle
from typing import Any

from closure_probe.capture.objects.wrappers import layers
from closure_probe.cluster.envelope import envelope
from closure_probe.compat import ray_core, ray_store, ray_tune
from closure_probe.repair.deferred import Deferred
from closure_probe.submission.decision import Pack
from closure_probe.submission.route import Route
from closure_probe.submission.values import decide_on_values
from closure_probe.tree import Wording

_WORDING = Wording("This is a value that it was given through tune.with_parameters.", "")


def prepared(name: str, value: object, trainable: Any) -> object:
    """Return `value`, or something that loads as `value` repaired.

    Raise if it cannot be pickled.
    """
    if ray_store.is_ref(value) or type(value) is Deferred:
        return value
    route = Route("parameter", _WORDING, is_stored=True, can_enclose=not ray_core.is_client())
    decision, carried = decide_on_values({name: value}, route, trainable, moves_from=math.inf)
    if not isinstance(decision, Pack):
        return value
    loaded = Deferred(pickle.loads, envelope(carried, decision))
    return Deferred(operator.getitem, Deferred(loaded), name)


def check_unflushed(trainable: Any) -> None:
    """Prepare the values given before `ray.init()`, when there may have been no guard yet."""
    for wrapper in filter(ray_tune.is_wrapper, layers(trainable)):
        ray_tune.replace_unflushed(wrapper, lambda name, value: prepared(name, value, trainable))
