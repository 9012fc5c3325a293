"""`decide`: measure one submission, and say what its hook is to do with it."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from closure_probe.advice import submissions
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.errors import ClosureTooLargeError, UnpicklableCaptureError
from closure_probe.measuring.examination import Examination, examine
from closure_probe.report import Report
from closure_probe.routes import Route
from closure_probe.settings import Settings
from closure_probe.submission import failures, notices
from closure_probe.submission.session import SESSION, Terms


@dataclasses.dataclass(frozen=True)
class Submit:
    """Hand the code to Ray as it is, inside `first_pass.lent()`."""

    first_pass: FirstPass = dataclasses.field(default_factory=FirstPass)
    settings: Settings = dataclasses.field(default_factory=Settings)
    report: Report | None = None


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

_WORTH_MAPPING = 2**16
_SHARED = (
    "Ray keeps it in the object store, and the workers on a node share its tensors and arrays."
)


def decide(
    code: Any,
    route: Route,
    param_space: Any = None,
    *,
    owner: Any = None,
    is_pickled_next: bool = True,
    first_pass: FirstPass | None = None,
    terms: Terms | None = None,
) -> Decision:
    """Measure `code`, tell the listeners, and apply the settings that are in force.

    Args:
        code: The function or class that Ray is about to pickle.
        route: The way that it will take.
        param_space: Tune's search space, which is checked for heavy values.
        owner: The object that the user holds, and may have probed, if that is not `code`.
        is_pickled_next: If not, a guard does not run the user's pickling code.
        first_pass: The one to go on with, if `code` has been pickled already.
        terms: Those that were in force when `code` was given, if that was earlier.

    Raises:
        UnpicklableCaptureError: Ray could not pickle it.
        ClosureTooLargeError: The settings say to refuse it, or Ray would and it cannot be moved.
    """
    terms = terms or SESSION.terms_for(code if owner is None else owner)
    may_run = is_pickled_next or not (terms and terms.settings)
    first_pass = first_pass or (FirstPass() if may_run else FirstPass.closed())
    if terms is None:
        return Submit(first_pass)
    try:
        examination = examine_under(terms.settings, code, route, first_pass, param_space)
    except Exception as error:
        failures.pass_unmeasured(error, code, param_space, route, terms.settings, first_pass.record)
        return Submit(first_pass)
    notices.warn_of_unmatched(_newly_unmatched(terms, examination), examination.report)
    notices.warn_of_out_of_reach(examination.plan.cuts.out_of_reach, examination.report)
    if not publish(examination, terms, code, route, param_space) or not terms.settings:
        return Submit(first_pass)
    return _apply(terms.settings, examination, route)


def decide_again(
    code: Any, route: Route, settings: Settings, told: Report | None
) -> Submit | Enclose:
    """Decide how to send code that Ray pickles later than it was given.

    Its size was judged when it was given. Repairs are logged if they differ from those in `told`.
    """
    first_pass = FirstPass()
    try:
        examination = examine_under(settings, code, route, first_pass)
    except Exception as error:
        failures.pass_unmeasured(error, code, None, route, settings, first_pass.record)
        return Submit(first_pass)
    report, repairs = examination.report, operator.attrgetter("rebuilt", "left_behind", "notes")
    is_news = told is None or repairs(told) != repairs(report) or report.paths_with("unpicklable")
    if is_news and not publish(examination, Terms(settings, [], set()), code, route):
        return Submit(first_pass)
    return in_place(settings, examination, route)


def examine_under(
    settings: Settings | None,
    code: Any,
    route: Route,
    first_pass: FirstPass,
    param_space: Any = None,
) -> Examination:
    """Measure `code`, which is being submitted."""
    examination = examine(code, route, settings, param_space, first_pass=first_pass)
    report = examination.report
    if not (settings and report.wording and is_to_be_shared(settings, examination, route)):
        return examination
    wording = dataclasses.replace(report.wording, context=_SHARED)
    return examination._replace(report=dataclasses.replace(report, wording=wording))


def is_to_be_shared(settings: Settings, examination: Examination, route: Route) -> bool:
    """Whether workers are to map something that Ray stores by itself."""
    is_wanted = settings.share and route.is_stored and route.can_enclose
    return is_wanted and examination.shareable_bytes >= _WORTH_MAPPING


def publish(
    examination: Examination, terms: Terms, code: Any, route: Route, param_space: Any = None
) -> bool:
    """Give the report to the listeners, and return whether to act on it.

    It raises if the code cannot be pickled. If Ray's own pickler disagrees with us about that, it
    returns False, and the code goes to Ray as it is.
    """
    report = examination.report
    for listener in terms.listeners:
        listener(report)
    if found := report.paths_with("unpicklable"):
        headline = f"Ray cannot pickle {notices.listed(found)}."
        if examination.repair_would_do:
            repair = (terms.settings or Settings()).spelled("repair", True)
            headline += f" Pass {repair} to have such things rebuilt or left behind."
        elif not route.can_enclose:
            headline += notices.ONLY_IF_PORTABLE
        refusal = UnpicklableCaptureError(headline, report)
        record = examination.first_pass.record
        failures.pass_unmeasured(refusal, code, param_space, route, terms.settings, record)
        return False
    if terms.settings:
        notices.log_repairs(report, examination.plan.notes)
        notices.log_unloadable(report)
        notices.log_finding(report, submissions.OWNED_REFERENCE_CODE)
        if examination.unmeasured and terms.settings.on_oversize != "offload":
            notices.log(f"closure_probe, on {report.name}: {examination.unmeasured}")
    return True


def _newly_unmatched(terms: Terms, examination: Examination) -> list[str]:
    """The patterns of `leave` to warn about: they match nothing, and were not tried before."""
    patterns = terms.settings.leave if terms.settings else ()
    unmatched = [p for p in patterns if p not in terms.tried | examination.plan.cuts.matched]
    terms.tried.update(patterns)
    return unmatched


def _apply(settings: Settings, examination: Examination, route: Route) -> Decision:
    """Raise or warn if the code is too large and will not be moved. Then choose how to send it."""
    report = examination.report
    is_over = report.total_bytes > (report.budget_bytes or 0)
    wants_move = is_over and settings.on_oversize == "offload"
    is_stuck = wants_move and bool(route.obstacle)

    problems = []
    if is_stuck:
        problems.append(f"The {route.subject} is too large. {route.obstacle}.")
    elif is_over and not wants_move:
        problems.append(f"The {route.subject} is too large.")
    if heavy := report.paths_with(submissions.PARAM_SPACE_CODE):
        where = notices.listed(heavy)
        problems.append(f"Ray copies {where} into every trial's config and results.")
    if problems:
        if settings.on_oversize == "raise" or (is_stuck and not route.accepts(report.total_bytes)):
            raise ClosureTooLargeError(" ".join(problems), report)
        notices.warn_of_size(" ".join(problems), report)

    if wants_move and not is_stuck and not route.is_stored:
        return Offload(settings, examination, route)
    if is_to_be_shared(settings, examination, route):
        notices.log_shared(report)
    elif wants_move and not is_stuck:
        notices.log_left_to_ray(report)
    else:
        notices.log_share_offer(report)
    return in_place(settings, examination, route)


def in_place(settings: Settings, examination: Examination, route: Route) -> Submit | Enclose:
    """Decide on code that is not offloaded: Ray gets either the code itself, or our pickle of it.

    Our pickle is needed for repairs and for `share`. It is also used where loading may fail,
    because it can then name the path that failed.
    """
    may_fail = any(finding.code == "unloadable" for finding in examination.findings_on_code) or (
        settings.repair and examination.runs_users_code_to_load
    )
    is_needed = examination.plan.changes_anything or is_to_be_shared(settings, examination, route)
    if route.can_enclose and (is_needed or may_fail):
        return Enclose(settings, examination, route)
    return Submit(examination.first_pass, settings)
