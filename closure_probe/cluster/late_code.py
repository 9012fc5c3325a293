"""Code that is packed only when Ray pickles it, as Ray Data does each time that a dataset runs."""

from __future__ import annotations

import functools
import operator
from typing import Any

from closure_probe.cluster.envelope import enclosed
from closure_probe.report import Report
from closure_probe.routes import Route
from closure_probe.settings import Settings
from closure_probe.submission.decision import Enclose, decide_again


class LateCode:
    """Calling it returns the code. It loads as a function that does so in the worker."""

    def __init__(self, code: Any, route: Route, settings: Settings, report: Report | None) -> None:
        """`report` is what the user has been told of the code so far."""
        self._code, self._route, self._settings, self._report = code, route, settings, report

    def __call__(self) -> Any:
        return self._code

    def __reduce__(self) -> tuple[Any, ...]:
        decision = decide_again(self._code, self._route, self._settings, self._report)
        if not isinstance(decision, Enclose):
            return functools.partial, (operator.getitem, (self._code,), 0)
        self._report = decision.report
        return functools.partial, (enclosed(self._code, decision),)
