"""Decide on data that goes to workers apart from any code: a parameter, or a value in a config."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from closure_probe.advice.tips import FATAL_CODES
from closure_probe.capture.objects.wrappers import carrier, layers, name_of
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.measuring.examination import Examination
from closure_probe.routes import CONFIG_VALUE, Route
from closure_probe.settings import Settings
from closure_probe.submission import failures, notices
from closure_probe.submission.decision import (
    Decision,
    Enclose,
    Offload,
    Submit,
    examine_under,
    is_to_be_shared,
    publish,
)
from closure_probe.submission.session import SESSION


def decide_on_values(
    values: dict[str, Any],
    route: Route,
    owner: Any,
    first_pass: FirstPass,
    *,
    moves_from: float = math.inf,
) -> tuple[Decision, Callable[[], dict[str, Any]]]:
    """Decide on values, by path, that the trainable `owner` will be given together.

    No budget applies. They are offloaded if they take `moves_from` bytes or more, and the
    listeners get a report only if something has to be done.

    Returns:
        The decision, and the function that was measured: calling it returns `values`.
    """
    carried, terms = carrier(values), SESSION.terms_for(owner)
    if terms is None or terms.settings is None:
        return Submit(), carried
    try:
        examination = examine_under(terms.settings, carried, route, first_pass)
    except Exception as error:
        failures.pass_unmeasured(error, carried, None, route, terms.settings, first_pass.record)
        return Submit(first_pass), carried
    terms.tried.update(examination.plan.cuts.matched)
    name = name_of(layers(owner)[-1])
    report = dataclasses.replace(examination.report, name=name, budget_bytes=None)
    examination = examination._replace(report=report)
    notices.warn_of_out_of_reach(examination.plan.cuts.out_of_reach, report)
    decision = _decision(terms.settings, examination, route, moves_from)
    is_notable = examination.plan.is_needed or isinstance(decision, Offload)
    is_notable = is_notable or any(map(report.paths_with, FATAL_CODES))
    if is_notable and not publish(examination, terms, carried, route):
        return Submit(first_pass), carried
    if is_to_be_shared(terms.settings, examination, route):
        notices.log_shared(report)
    return decision, carried


def decide_on_values_again(
    values: dict[str, Any], route: Route, settings: Settings
) -> tuple[Decision, Callable[[], dict[str, Any]]]:
    """The same, for values that Ray stores later than they were given. The user has been told."""
    carried, first_pass = carrier(values), FirstPass()
    try:
        examination = examine_under(settings, carried, route, first_pass)
        return _decision(settings, examination, route), carried
    except Exception as error:
        failures.pass_unmeasured(error, carried, None, route, settings, first_pass.record)
        return Submit(first_pass), carried


def _decision(
    settings: Settings, examination: Examination, route: Route, moves_from: float = math.inf
) -> Decision:
    if examination.report.total_bytes >= moves_from:
        return Offload(settings, examination, route)
    # Tune copies a config before it pickles it, and so could not be lent our run of the user's
    # code.
    is_used_up = route is CONFIG_VALUE and examination.first_pass.record.has_users_code
    if examination.plan.is_needed or is_used_up or is_to_be_shared(settings, examination, route):
        return Enclose(settings, examination, route)
    return Submit(examination.first_pass, settings, examination.report)
