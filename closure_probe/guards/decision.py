"""`decide`: measure one submission, tell the user, and say what its hook is to do with it.

A program that works on plain Ray must work inside a guard. So where our own work fails, the
question is whether Ray would take the code. If so, it gets the code as it is, and the user gets one
warning.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from typing import Any

from closure_probe.advice import submissions
from closure_probe.advice.tips import FATAL_CODES
from closure_probe.capture.objects.wrappers import layers, name_of
from closure_probe.capture.sizing.counter import plain_size
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.errors import (
    ClosureProbeError,
    ClosureTooLargeError,
    UnpicklableCaptureError,
    describe_error,
)
from closure_probe.guards import notices
from closure_probe.guards.examination import Examination, examine
from closure_probe.guards.session import SESSION, Terms
from closure_probe.report import Report
from closure_probe.routes import CONFIG_VALUE, Route
from closure_probe.settings import Settings


@dataclasses.dataclass(frozen=True)
class Submit:
    """Hand the code to Ray as it is, inside `first_pass.lent()`."""

    first_pass: FirstPass = dataclasses.field(default_factory=FirstPass)
    settings: Settings = dataclasses.field(default_factory=Settings)
    report: Report | None = None
    """None if no guard applies, or if we have stepped aside."""


@dataclasses.dataclass(frozen=True)
class Pack:
    """Pickle the code ourselves, and hand Ray something that loads as it."""

    settings: Settings
    examination: Examination
    route: Route

    @property
    def report(self) -> Report:
        return self.examination.report

    @property
    def first_pass(self) -> FirstPass:
        return self.examination.first_pass


class Offload(Pack):
    """The pickle goes to the object store, and what Ray gets is small."""


class Enclose(Pack):
    """The pickle is inside what Ray gets, and so lasts as long as plain Ray's would."""


Decision = Submit | Offload | Enclose

_repairs = operator.attrgetter("rebuilt", "left_behind", "notes")


def decide(
    code: Any,
    route: Route,
    param_space: Any = None,
    *,
    owner: Any = None,
    is_pickled_next: bool = True,
    first_pass: FirstPass | None = None,
    terms: Terms | None = None,
    told: Report | None = None,
) -> Decision:
    """Measure `code`, tell the listeners, and apply the settings that are in force.

    Args:
        code: The function or class that Ray is about to pickle, or a `carrier` of data.
        route: The way that it will take.
        param_space: Tune's search space, which is checked for heavy values.
        owner: The object that the user holds, and may have probed, if that is not `code`. For
            data, it is the trainable that will get the data.
        is_pickled_next: If not, a guard does not run the user's pickling code.
        first_pass: The one to go on with, if `code` has been pickled already.
        terms: Those that were in force when `code` was given, if that was earlier.
        told: The last report, if `code` was decided on before. The user then hears only what is
            new, and the listeners hear nothing.

    Raises:
        UnpicklableCaptureError: Ray could not pickle it.
        ClosureTooLargeError: The settings say to refuse it, or Ray would and it cannot be moved.
    """
    owner = code if owner is None else owner
    terms = terms or SESSION.terms_for(owner)
    settings = terms.settings if terms else None
    if first_pass is None:
        first_pass = FirstPass() if is_pickled_next or not settings else FirstPass.closed()
    if terms is None or (route.is_data and not settings):
        return Submit(first_pass)

    def step_aside(error: Exception) -> Submit:
        _pass_unmeasured(error, code, param_space, route, settings, first_pass)
        return Submit(first_pass)

    try:
        examination = examine(code, route, settings, param_space, first_pass=first_pass)
    except Exception as error:
        return step_aside(error)
    report = examination.report
    if route.is_data:
        name = told.name if told else name_of(layers(owner)[-1])
        report = dataclasses.replace(report, name=name, budget_bytes=None)
        examination = examination._replace(report=report)
    decision = _choose(settings, examination, route) if settings else Submit(first_pass)

    is_notable = not route.is_data or _is_notable_data(examination, decision)
    if told is None:
        _check_patterns(terms, examination, route)
        if is_notable:
            for listener in terms.listeners:
                listener(report)
    if report.paths_with("unpicklable"):
        return step_aside(_unpicklable(examination, route, settings or Settings()))
    if settings and is_notable and (told is None or _repairs(told) != _repairs(report)):
        _log_findings(settings, examination)
        if not (told and _is_over(told)):
            _judge_size(settings, report, route)
    if settings and told is None and not isinstance(decision, Offload):
        _log_staying(settings, examination, route)
    return decision


def _choose(settings: Settings, examination: Examination, route: Route) -> Decision:
    if route is CONFIG_VALUE:
        is_moved = examination.report.total_bytes >= submissions.HEAVY_CONFIG_BYTES
    else:
        is_moved = _wants_move(settings, examination.report) and route.can_offload
    return (Offload if is_moved else in_place)(settings, examination, route)


def in_place(settings: Settings, examination: Examination, route: Route) -> Submit | Enclose:
    """Decide on what is not offloaded: Ray gets either the thing itself, or our pickle of it.

    Our pickle is needed for repairs and for `share`. It is also used for code that may fail to
    load, because it can then name the path that failed.
    """
    plan, first_pass = examination.plan, examination.first_pass
    if route.is_data:
        # Tune copies a config before it pickles it, so it cannot be lent our reductions.
        is_used_up = route is CONFIG_VALUE and first_pass.record.has_users_code
        is_needed = plan.is_needed or is_used_up
    else:
        may_fail = any(finding.code == "unloadable" for finding in examination.findings_on_code)
        may_fail = may_fail or (settings.repair and examination.runs_users_code_to_load)
        is_needed = plan.changes_anything or may_fail or route.is_nested
    if route.can_enclose and (is_needed or examination.is_shared):
        return Enclose(settings, examination, route)
    return Submit(first_pass, settings, examination.report)


def _is_over(report: Report) -> bool:
    return report.budget_bytes is not None and report.total_bytes > report.budget_bytes


def _wants_move(settings: Settings, report: Report) -> bool:
    return _is_over(report) and settings.on_oversize == "offload"


# What the user hears


def _is_notable_data(examination: Examination, decision: Decision) -> bool:
    """Data gets a report of its own only if something has to be done about it."""
    is_fatal = any(map(examination.report.paths_with, FATAL_CODES))
    return is_fatal or examination.plan.is_needed or isinstance(decision, Offload)


def _check_patterns(terms: Terms, examination: Examination, route: Route) -> None:
    """Warn of each pattern of `leave` that matches nothing in the code, or in its data before."""
    cuts, report = examination.plan.cuts, examination.report
    terms.tried.update(cuts.matched)
    if terms.settings and not route.is_data:
        unmatched = [pattern for pattern in terms.settings.leave if pattern not in terms.tried]
        terms.tried.update(unmatched)
        notices.warn_of_unmatched(unmatched, report)
    notices.warn_of_out_of_reach(cuts.out_of_reach, report)


def _unpicklable(examination: Examination, route: Route, settings: Settings) -> Exception:
    found = notices.listed(examination.report.paths_with("unpicklable"))
    headline = f"Ray cannot pickle {found}." if route.is_rays else f"{found} cannot be pickled."
    if examination.repair_would_do:
        repair = settings.spelled("repair", True)
        headline += f" Pass {repair} to have such things rebuilt or left behind."
    elif not route.can_enclose:
        headline += notices.ONLY_IF_PORTABLE
    return UnpicklableCaptureError(headline, examination.report)


def _log_findings(settings: Settings, examination: Examination) -> None:
    report = examination.report
    notices.log_repairs(report, examination.plan.notes)
    notices.log_unloadable(report)
    notices.log_finding(report, submissions.OWNED_REFERENCE_CODE)
    if examination.unmeasured and settings.on_oversize != "offload":
        notices.log(f"closure_probe, on {report.name}: {examination.unmeasured}")


def _judge_size(settings: Settings, report: Report, route: Route) -> None:
    """Raise or warn if the code is too large and will not be moved."""
    wants_move = _wants_move(settings, report)
    is_stuck = wants_move and bool(route.obstacle)
    problems = []
    if is_stuck:
        problems.append(f"The {route.subject} is too large. {route.obstacle}.")
    elif _is_over(report) and not wants_move:
        problems.append(f"The {route.subject} is too large.")
    if heavy := report.paths_with(submissions.PARAM_SPACE_CODE):
        where = notices.listed(heavy)
        problems.append(f"Ray copies {where} into every trial's config and results.")
    if problems:
        if settings.on_oversize == "raise" or (is_stuck and not route.accepts(report.total_bytes)):
            raise ClosureTooLargeError(" ".join(problems), report)
        notices.warn_of_size(" ".join(problems), report)


def _log_staying(settings: Settings, examination: Examination, route: Route) -> None:
    """Say what becomes of something that we do not offload."""
    report = examination.report
    if examination.is_shared:
        notices.log_shared(report)
    elif _wants_move(settings, report) and not route.obstacle:
        notices.log_left_to_ray(report)
    elif not route.is_data:
        notices.log_share_offer(report)


# Stepping aside


def _pass_unmeasured(
    error: Exception,
    code: Any,
    param_space: Any,
    route: Route,
    settings: Settings | None,
    first_pass: FirstPass,
) -> None:
    """Measuring `code` raised `error`. Warn and return if plain Ray may take it, or else raise."""
    if settings is None or settings.on_oversize == "raise":
        raise error
    with first_pass.record.applied():
        size = plain_size(code, route.limit.refused_bytes if route.limit else math.inf)
        first_pass.record.close()
        may_go_through = size is not None and route.accepts(size) and plain_size(param_space)
    if isinstance(error, ClosureProbeError) and not may_go_through:
        raise error  # Ray would fail too, and our error has the path
    if size is not None:  # otherwise Ray is about to say what is wrong
        _warn_or_refuse(f"Measuring it failed: {_said(error)}", error, size, route)


def pass_unmoved(error: Exception, decision: Pack) -> None:
    """Packing the code raised `error`. Warn and return if plain Ray may take it, or else raise."""
    report, route = decision.report, decision.route
    if report.rebuilt or report.left_behind:
        headline = f"The repaired {route.subject} could not be sent: {_said(error)}"
        raise ClosureProbeError(headline, report) from error
    reason = f"Offloading it failed: {_said(error)}"
    _warn_or_refuse(reason, error, report.total_bytes, route, report)


def _warn_or_refuse(
    reason: str, error: Exception, size: int, route: Route, report: Report | None = None
) -> None:
    if not route.accepts(size):
        headline = f"The {route.subject} is too large for Ray. {reason}"
        raise ClosureTooLargeError(headline, report) from error
    notices.warn_of_stepping_aside(route, reason, report)


def _said(error: Exception) -> str:
    """An error in one line. For one of ours, that is its headline without the report."""
    return str(error.args[0]) if isinstance(error, ClosureProbeError) else describe_error(error)
