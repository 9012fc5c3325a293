"""`decide`: measure one submission, and say what its hook is to do with it."""

from __future__ import annotations

import dataclasses
from typing import Any

from closure_probe.advice import param_space as heavy_config
from closure_probe.errors import (
    ClosureTooLargeError,
    UnpicklableCaptureError,
)
from closure_probe.report import Report
from closure_probe.report.measurement import report_on
from closure_probe.submission import failures, notices
from closure_probe.submission.route import Route
from closure_probe.submission.session import SESSION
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
        failures.pass_unmeasured(error, code, param_space, route, terms.settings)
        return Submit()
    for listener in terms.listeners:
        listener(report)
    if found := report.paths_with("unpicklable"):
        refusal = UnpicklableCaptureError(f"Ray cannot pickle {notices.listed(found)}.", report)
        failures.pass_unmeasured(refusal, code, param_space, route, terms.settings)
        return Submit()
    return _apply(terms.settings, report, route) if terms.settings else Submit()


def _measure(code: Any, param_space: Any, route: Route, settings: Settings | None) -> Report:
    budget = settings.budget_bytes if settings else None
    if budget is not None and route.limit:
        budget = min(budget, route.limit.safe_bytes)
    return dataclasses.replace(
        report_on(code, param_space, is_pickled_next=True),
        budget_bytes=budget,
        subject=route.subject,
        wording=route.wording,
    )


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
