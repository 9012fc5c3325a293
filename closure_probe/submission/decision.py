"""One policy applied to one submission: measure it, then raise, warn, pass or have it offloaded."""

from __future__ import annotations

import dataclasses
import logging
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.advice import param_space as heavy_config
from closure_probe.errors import ClosureSizeWarning, ClosureTooLargeError, UnpicklableCaptureError
from closure_probe.report import Report
from closure_probe.report.measurement import measure
from closure_probe.sizes import format_size
from closure_probe.submission.route import Route
from closure_probe.submission.settings import Policy

logger = logging.getLogger("closure_probe")


@dataclasses.dataclass(frozen=True)
class Review:
    policy: Policy | None
    """None only measures, for the listeners."""
    listeners: Sequence[Callable[[Report], None]] = ()
    """Each gets the submission's report, whatever the outcome."""

    @property
    def copy_on_write(self) -> bool:
        return self.policy is not None and self.policy.copy_on_write

    @property
    def trace_memory(self) -> bool:
        return self.policy is not None and self.policy.trace_memory

    def pickled_size(self, code: Any) -> int:
        report = measure(code)
        if report.paths_with("unpicklable"):
            self._publish(report)
        return report.total_bytes

    def review(self, code: Any, route: Route, param_space: Any = None) -> Report | None:
        budget = self.policy.budget_bytes if self.policy else None
        if budget is not None and route.largest is not None:
            budget = min(budget, route.largest)
        report = measure(code, param_space)
        report = dataclasses.replace(report, budget_bytes=budget, subject=route.subject)
        self._publish(report)
        if self.policy is None or budget is None:
            return None
        if unloadable := report.paths_with("unloadable"):
            logger.warning(
                "closure_probe expects workers to fail at loading %s.", _listed(unloadable)
            )

        outcome, is_over = self.policy.on_oversize, report.total_bytes > budget
        problems, stops = [], outcome == "raise"
        if is_over and outcome != "offload":
            problems.append(f"The {route.subject} is too large.")
        elif is_over and route.obstacle:
            problems.append(f"The {route.subject} is too large. {route.obstacle}.")
            stops = route.largest is not None and report.total_bytes > route.largest
        elif is_over and route.is_stored:
            logger.warning("%s", _left_to_ray(report))
        if heavy := report.paths_with(heavy_config.CODE):
            problems.append(f"Ray copies {_listed(heavy)} into every trial's config and results.")
        if problems and stops:
            raise ClosureTooLargeError(" ".join(problems), report)
        if problems:
            warnings.warn(ClosureSizeWarning(" ".join(problems), report), stacklevel=_users_level())
        moves = outcome == "offload" and not route.obstacle and not route.is_stored
        return report if is_over and moves else None

    def _publish(self, report: Report) -> None:
        """Tell the listeners, and stop here if Ray could not pickle it either."""
        for listener in self.listeners:
            listener(report)
        if found := report.paths_with("unpicklable"):
            raise UnpicklableCaptureError(f"Ray cannot pickle {_listed(found)}.", report)


def _left_to_ray(report: Report) -> str:
    mostly = (
        f", most of it at {_listed([n.path for n in report.culprits])}" if report.culprits else ""
    )
    return paths.printable(
        f"closure_probe left {report.name} to Ray, which keeps a {report.subject} in the object "
        f"store itself. It takes {format_size(report.total_bytes)}{mostly}."
    )


def _listed(found: list[str]) -> str:
    first = paths.shorten(paths.printable(found[0]), 160)
    return first + (f" and {len(found) - 1:,} more" if len(found) > 1 else "")


def _users_level() -> int:
    """The `stacklevel`, for the caller, of the nearest frame outside Ray and this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and _package(frame) in ("ray", "closure_probe"):
        level, frame = level + 1, frame.f_back
    return level


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
