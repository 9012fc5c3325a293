"""Step aside where our own work fails.

A program that works on plain Ray must work inside a guard. So whatever has gone wrong, the question
is whether Ray would take the code. If so, it gets the code as it is, and the user one warning.
"""

from __future__ import annotations

import math
from typing import Any

from closure_probe.capture.sizing.counter import plain_size
from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.errors import ClosureProbeError, ClosureTooLargeError, describe_error
from closure_probe.report import Report
from closure_probe.routes import Route
from closure_probe.settings import Settings
from closure_probe.submission import notices


def pass_unmeasured(
    error: Exception,
    code: Any,
    param_space: Any,
    route: Route,
    settings: Settings | None,
    record: Reductions,
) -> None:
    """Measuring `code` raised `error`. Warn and return if plain Ray may take it, or else raise."""
    if settings is None or settings.on_oversize == "raise":
        raise error
    with record.applied():
        size = plain_size(code, route.limit.refused_bytes if route.limit else math.inf)
        record.close()
        may_go_through = size is not None and route.accepts(size) and plain_size(param_space)
    if isinstance(error, ClosureProbeError) and not may_go_through:
        raise error  # Ray would fail too, and our error has the path
    if size is not None:  # otherwise Ray is about to say what is wrong
        _warn_or_refuse(f"Measuring it failed: {_said(error)}", error, size, route)


def pass_unmoved(error: Exception, report: Report, route: Route) -> None:
    """Packing the code raised `error`. Warn and return if plain Ray may take it, or else raise."""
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
    notices.warn_of_stepping_aside(route.subject, reason, report)


def _said(error: Exception) -> str:
    """An error in one line. For one of ours, that is its headline without the report."""
    return str(error.args[0]) if isinstance(error, ClosureProbeError) else describe_error(error)
