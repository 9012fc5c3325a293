"""Decide on a `portable` object at its first pickle, and pack it at each."""

from __future__ import annotations

import operator
import pickle
import threading
from typing import Any, NamedTuple

from closure_probe.capture.sizing.skeleton import FirstPass, Skeleton, SkeletonMaker
from closure_probe.compat import picklers
from closure_probe.errors import ClosureTooLargeError, UnpicklableCaptureError
from closure_probe.measuring.examination import Examination, examine, skeleton_maker
from closure_probe.repair.plan import RepairPlan
from closure_probe.report import Report
from closure_probe.routes import PORTABLE
from closure_probe.settings import Settings
from closure_probe.shipping import Deferred, after
from closure_probe.submission import notices

_repairs = operator.attrgetter("rebuilt", "left_behind", "notes")


class _Known(NamedTuple):
    """What the last measurement has settled, for the pickles that follow it."""

    plan: RepairPlan
    rebuilt_classes: set[type]
    maker: SkeletonMaker
    modules: bytes | None
    """A pickle whose loading makes the modules that we send along importable."""

    def reduction(self, skeleton: Skeleton) -> tuple[Any, ...]:
        """The outer pickler gets the gaps, so it can still map them or send them out of band."""
        load, args = skeleton.reduction()
        return after(Deferred(pickle.loads, self.modules), load) if self.modules else load, args


class Sender:
    def __init__(self, obj: object, settings: Settings) -> None:
        self._obj, self.settings = obj, settings
        self._lock = threading.RLock()  # pools pickle in threads of their own
        self._is_busy = self._has_warned = False
        self._told: Report | None = None
        self._known: _Known | None = None

    def reduce(self) -> tuple[Any, ...]:
        with self._lock:
            if self._is_busy:  # the object holds its own wrapper, and our pickler has come to that
                return operator.getitem, ((self._obj,), 0)
            self._is_busy = True
            try:
                with picklers.without_ray():
                    return self._reduce()
            finally:
                self._is_busy = False

    def _reduce(self) -> tuple[Any, ...]:
        is_judged, first_pass = self._told is not None, FirstPass()
        if (known := self._known) and known.plan.renew():
            try:
                skeleton = known.maker.make(self._obj, first_pass.record)
            except Exception:
                is_judged = False  # it has gained something that the plan does not cover
            else:
                if known.plan.rebuilt_classes <= known.rebuilt_classes:
                    return known.reduction(skeleton)
        self._known = None
        examination = examine(self._obj, PORTABLE, self.settings, first_pass=first_pass)
        self._judge(examination, checks_size=not is_judged)
        plan = examination.plan
        maker = skeleton_maker(PORTABLE, self.settings, plan)
        modules = pickle.dumps(plan.with_sources(None)) if plan.sends_modules else None
        self._known = known = _Known(plan, plan.rebuilt_classes, maker, modules)
        return known.reduction(first_pass.skeleton or maker.make(self._obj, first_pass.record))

    def _judge(self, examination: Examination, *, checks_size: bool) -> None:
        """Raise if it is not to be sent, and tell the user what they have not been told."""
        report, plan, told = examination.report, examination.plan, self._told
        if found := report.paths_with("unpicklable"):
            raise UnpicklableCaptureError(f"{notices.listed(found)} cannot be pickled.", report)
        if checks_size and report.total_bytes > self.settings.budget_bytes:
            headline = "The portable object is too large."
            if self.settings.on_oversize == "raise":
                self._told = None
                raise ClosureTooLargeError(headline, report)
            if not self._has_warned:
                notices.warn_of_size(headline, report)
                self._has_warned = True
        if told is None:
            unmatched = [
                pattern for pattern in self.settings.leave if pattern not in plan.cuts.matched
            ]
            notices.warn_of_unmatched(unmatched, report)
            notices.warn_of_out_of_reach(plan.cuts.out_of_reach, report)
            notices.log_unloadable(report)
        if told is None or _repairs(told) != _repairs(report):
            notices.log_repairs(report, plan.notes)
        self._told = report
