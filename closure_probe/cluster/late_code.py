"""Code that is packed only when Ray pickles it, as Ray Data does each time that a dataset runs."""

from __future__ import annotations

import functools
import operator
from typing import Any

from closure_probe.cluster.envelope import enclosed, loading
from closure_probe.report import Report
from closure_probe.routes import Route
from closure_probe.settings import Settings
from closure_probe.submission.decision import Enclose, decide, decide_again
from closure_probe.submission.session import Terms


class LateCode:
    """Calling it returns the code. It loads as a function that does so in the worker."""

    closure_probe_pickles_others = True  # see `reductions.PICKLES_OTHERS`

    def __init__(
        self,
        code: Any,
        route: Route,
        settings: Settings,
        report: Report | None,
        undecided: Terms | None = None,
    ) -> None:
        """`report` is what the user has been told of the code so far.

        If the code has yet to be judged at all, `undecided` has the terms under which it was given.
        """
        self._code, self._route, self._settings, self._report = code, route, settings, report
        self._undecided = undecided

    def __call__(self) -> Any:
        return self._code

    def __reduce__(self) -> tuple[Any, ...]:
        if self._undecided:
            decision = decide(self._code, self._route, terms=self._undecided)
            self._undecided = None
        else:
            decision = decide_again(self._code, self._route, self._settings, self._report)
        if isinstance(decision, Enclose):
            self._report = decision.report
            return functools.partial, (enclosed(self._code, decision),)
        code = self._code
        if skeleton := decision.first_pass.skeleton:
            code = loading(skeleton)
        return functools.partial, (operator.getitem, (code,), 0)
