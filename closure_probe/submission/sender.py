"""Decide on a `portable` object at its first pickle, and pack it at each."""

from __future__ import annotations

import contextlib
import operator
import pickle
import threading
from typing import Any, NamedTuple

from closure_probe.capture.sizing.skeleton import FirstPass, Skeleton, SkeletonMaker
from closure_probe.compat import picklers
from closure_probe.measuring.examination import skeleton_maker
from closure_probe.repair.plan import RepairPlan
from closure_probe.report import Report
from closure_probe.routes import PORTABLE
from closure_probe.settings import Settings
from closure_probe.shipping import Deferred, after
from closure_probe.submission.decision import Pack, decide
from closure_probe.submission.session import Terms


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
        self._terms, self._is_busy = Terms(settings, [], set()), False
        self._told: Report | None = None
        self._known: _Known | None = None

    def reduce(self) -> tuple[Any, ...]:
        with self._lock:
            if self._is_busy:  # the object holds its own wrapper, and our pickler has come to that
                return self._as_it_is()
            self._is_busy = True
            try:
                with picklers.without_ray():
                    return self._reduce()
            finally:
                self._is_busy = False

    def _reduce(self) -> tuple[Any, ...]:
        first_pass = FirstPass()
        if (known := self._known) and known.plan.renew():
            with contextlib.suppress(Exception):  # it has gained what the plan does not cover
                skeleton = known.maker.make(self._obj, first_pass.record)
                if known.plan.rebuilt_classes <= known.rebuilt_classes:
                    return known.reduction(skeleton)
        self._known = None
        decision = decide(
            self._obj, PORTABLE, first_pass=first_pass, terms=self._terms, told=self._told
        )
        if not isinstance(decision, Pack):
            return self._as_it_is()
        self._told, plan = decision.report, decision.examination.plan
        maker = skeleton_maker(PORTABLE, self.settings, plan)
        modules = pickle.dumps(plan.with_sources(None)) if plan.sends_modules else None
        self._known = known = _Known(plan, plan.rebuilt_classes, maker, modules)
        return known.reduction(first_pass.skeleton or maker.make(self._obj, first_pass.record))

    def _as_it_is(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._obj,), 0)
