"""The values that are given to `tune.with_parameters`.

Tune stores each value at once, or at `ray.init()` if that is still to come. We store it at the same
moment, packed if it is to be repaired or shared, and Tune takes the reference in its place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.wrappers import carrier, layers
from closure_probe.cluster.payloads import enclosed
from closure_probe.compat import ray_core, ray_store, ray_tune
from closure_probe.guards.decision import Decision, Pack, decide, pass_unmoved
from closure_probe.guards.session import SESSION, Terms
from closure_probe.guards.stored import MEASURED, StoredObject
from closure_probe.report import Report
from closure_probe.routes import PARAMETER, Route
from closure_probe.shipping import Deferred


def attached(attach: Callable[..., Any], trainable: Any, values: dict[str, Any]) -> Any:
    """Call `tune.with_parameters`, which is `attach`. Raise if a value cannot be pickled."""
    import ray

    if not ray.is_initialized():
        wrapper = attach(trainable, **values)
        check_unflushed(wrapper)
        return wrapper
    with contextlib.ExitStack() as loans:  # for the values that are left for Tune to store
        for name, value in values.items():
            if not ray_store.is_ref(value):
                carried = carrier({name: value})
                decision = decide(carried, _route(), owner=trainable)
                values[name] = _stored(name, decision, carried)
                loans.enter_context(decision.first_pass.lent())
        return attach(trainable, **values)


def check_unflushed(trainable: Any) -> None:
    """Check the values that wait for `ray.init()`, and have the settings apply to them then."""
    terms = SESSION.terms_for(trainable)
    if terms is None or terms.settings is None:
        return
    for wrapper in filter(ray_tune.is_wrapper, layers(trainable)):
        told: dict[str, Report | None] = {}
        store = functools.partial(_stored_late, Terms(terms.settings, [], set()), told)
        for name, value in ray_tune.intercept_flush(wrapper, store).items():
            carried = carrier({name: value})
            told[name] = decide(carried, _route(), owner=trainable, is_pickled_next=False).report


def _stored_late(terms: Terms, told: dict[str, Report | None], name: str, value: object) -> object:
    if name not in told:  # the check has raised
        return value
    carried = carrier({name: value})
    return _stored(name, decide(carried, _route(), terms=terms, told=told[name]), carried)


def _stored(name: str, decision: Decision, carried: Callable[[], dict[str, Any]]) -> object:
    """A reference to the one value in `carried`, or that value if we have nothing to do with it."""
    import ray

    value = carried()[name]
    if decision.report is None or ray_core.is_client():
        return value
    if isinstance(decision, Pack):
        try:
            unpacked = Deferred(enclosed(carried, decision))
            value = Deferred(operator.getitem, Deferred(unpacked), name)
        except Exception as error:
            pass_unmoved(error, decision)
            return value
        decision.first_pass.forget()
    with decision.first_pass.lent():
        ref = ray.put(value)
    MEASURED[ref.binary()] = StoredObject.of(decision.report)
    return ref


def _route() -> Route:
    return dataclasses.replace(PARAMETER, can_enclose=not ray_core.is_client())
