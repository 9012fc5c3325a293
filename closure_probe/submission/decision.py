"""`decide`: measure one submission, and say what its hook is to do with it.

A program that works on plain Ray must work inside a guard. So wherever our own work fails, for any
reason, the question is whether Ray would take the code. If it would, we step aside.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from closure_probe.advice import param_space as heavy_config
from closure_probe.capture.counter import plain_size
from closure_probe.errors import (
    ClosureProbeError,
    ClosureTooLargeError,
    UnpicklableCaptureError,
    describe_error,
)
from closure_probe.report import Report
from closure_probe.report.measurement import report_on
from closure_probe.submission import notices
from closure_probe.submission.route import Route
from closure_probe.submission.session import SESSION, Terms
from closure_probe.submission.settings import Settings


@dataclasses.dataclass(frozen=True)
class Submit:
    """Hand the code to Ray as it is."""

    settings: Settings = dataclasses.field(default_factory=Settings)


@dataclasses.dataclass(frozen=True)
class Offload:
    """Move the code to the object store, and hand Ray something small in its place."""

    settings: Settings
    report: Report
    route: Route


Decision = Submit | Offload


def decide(code: Any, route: Route, param_space: Any = None, *, owner: Any = None) -> Decision:
    """Measure `code`, tell the listeners, and apply the settings that are in force.

    Args:
        code: The function or class that Ray is about to pickle.
        route: The way that it will take.
        param_space: Tune's search space, which is checked for heavy values.
        owner: The object that the user holds, and may have probed, if that is not `code`.

    Raises:
        UnpicklableCaptureError: Ray could not pickle it.
        ClosureTooLargeError: The settings say to refuse it, or Ray would and it cannot be moved.
    """
    terms = SESSION.terms_for(code if owner is None else owner)
    if terms is None:
        return Submit()
    try:
        report = _measure(code, param_space, route, terms.settings)
    except Exception as error:
        return _after_failure(error, code, param_space, route, terms)
    for listener in terms.listeners:
        listener(report)
    if found := report.paths_with("unpicklable"):
        refusal = UnpicklableCaptureError(f"Ray cannot pickle {notices.listed(found)}.", report)
        return _after_failure(refusal, code, param_space, route, terms)
    return _apply(terms.settings, report, route) if terms.settings else Submit()


def step_aside(decision: Offload, reason: str | Exception) -> None:
    """Warn that code which was to be offloaded goes to Ray as it is, or raise if Ray refuses it."""
    report, route = decision.report, decision.route
    if isinstance(reason, Exception):
        is_ours = isinstance(reason, ClosureProbeError)
        said = reason.args[0] if is_ours else f"Offloading it failed: {describe_error(reason)}"
        if not route.accepts(report.total_bytes):
            headline = said if is_ours else f"The {route.subject} is too large for Ray. {said}"
            raise ClosureTooLargeError(headline, report) from reason
        reason = said
    notices.warn_of_stepping_aside(route.subject, str(reason), report)


def _measure(code: Any, param_space: Any, route: Route, settings: Settings | None) -> Report:
    budget = None
    if settings:
        budget = min(settings.budget_bytes, route.limit.safe_bytes if route.limit else math.inf)
    return dataclasses.replace(
        report_on(code, param_space, is_pickled_next=True),
        budget_bytes=None if budget is None else int(budget),
        subject=route.subject,
        wording=route.wording,
    )


def _after_failure(
    error: Exception, code: Any, param_space: Any, route: Route, terms: Terms
) -> Submit:
    """Step aside where measuring has failed, if Ray's own pickler does better. Otherwise raise."""
    if terms.settings is None or terms.settings.on_oversize == "raise":
        raise error
    size = plain_size(code, route.limit.refused_bytes if route.limit else math.inf)
    is_ours = isinstance(error, ClosureProbeError)
    reason = f"Measuring it failed: {error.args[0] if is_ours else describe_error(error)}"
    if size is None or (is_ours and plain_size(param_space) is None):
        if is_ours:
            raise error
        return Submit()  # Ray's own error says more than ours could
    if not route.accepts(size):
        raise ClosureTooLargeError(f"The {route.subject} is too large for Ray. {reason}") from error
    notices.warn_of_stepping_aside(route.subject, reason)
    return Submit()


def _apply(settings: Settings, report: Report, route: Route) -> Decision:
    """Raise or warn about what is too large and will not be moved, then choose for the rest."""
    notices.log_unloadable(report)
    is_over = report.total_bytes > (report.budget_bytes or 0)
    wants_move = is_over and settings.on_oversize == "offload"
    is_stuck = wants_move and bool(route.obstacle)

    problems = []
    if is_stuck:
        problems.append(f"The {route.subject} is too large. {route.obstacle}.")
    elif is_over and not wants_move:
        problems.append(f"The {route.subject} is too large.")
    if heavy := report.paths_with(heavy_config.CODE):
        where = notices.listed(heavy)
        problems.append(f"Ray copies {where} into every trial's config and results.")
    if problems:
        if settings.on_oversize == "raise" or (is_stuck and not route.accepts(report.total_bytes)):
            raise ClosureTooLargeError(" ".join(problems), report)
        notices.warn_of_size(" ".join(problems), report)

    if not wants_move or is_stuck:
        return Submit(settings)
    if route.is_stored:
        notices.log_left_to_ray(report)
        return Submit(settings)
    return Offload(settings, report, route)
