"""What `probe` and `guard` do with a trainable once it is measured."""

from __future__ import annotations

import dataclasses
import logging
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from closure_probe import paths
from closure_probe.advice import param_space as heavy_config
from closure_probe.cluster.limits import largest_trainable
from closure_probe.errors import ClosureSizeWarning, ClosureTooLargeError, UnpicklableCaptureError
from closure_probe.measuring import measure
from closure_probe.render.text import printable
from closure_probe.report import Report
from closure_probe.sizes import Size, parse_size

OnOversize = Literal["offload", "raise", "warn"]

DEFAULT_BUDGET = "10MB"

logger = logging.getLogger("closure_probe")


@dataclass(frozen=True)
class Policy:
    budget_bytes: int
    on_oversize: OnOversize
    copy_on_write: bool

    @classmethod
    def parse(cls, budget: Size, on_oversize: OnOversize, copy_on_write: bool) -> Policy:
        if on_oversize not in get_args(OnOversize):
            raise ValueError(
                f"on_oversize must be 'offload', 'raise' or 'warn', not {on_oversize!r}."
            )
        if not isinstance(copy_on_write, bool):
            raise TypeError(f"copy_on_write must be True or False, not {copy_on_write!r}.")
        return cls(parse_size(budget), on_oversize, copy_on_write)


@dataclass(frozen=True)
class Review:
    """One policy, applied to one submission."""

    policy: Policy
    listeners: Sequence[Callable[[Report], None]] = ()
    """Each gets the submission's report, whatever the outcome."""

    @property
    def copy_on_write(self) -> bool:
        return self.policy.copy_on_write

    def pickled_size(self, trainable: Any) -> int:
        report = self._measure(trainable, None)
        if error := unpicklable_error(report):
            self._publish(report)
            raise error
        return report.total_bytes

    def review(self, trainable: Any, param_space: dict[str, Any] | None) -> Report | None:
        report = self._measure(trainable, param_space)
        self._publish(report)
        if error := unpicklable_error(report):
            raise error
        for path in _paths(report, "unloadable"):
            logger.warning("closure_probe expects trials to fail at loading %s.", path)

        outcome = self.policy.on_oversize
        is_over = report.total_bytes > (report.budget_bytes or 0)
        problems = []
        if is_over and outcome != "offload":
            problems.append("The trainable is too large.")
        if heavy := _paths(report, heavy_config.CODE):
            problems.append(f"Ray copies {_listed(heavy)} into every trial's config and results.")
        if problems and outcome == "raise":
            raise ClosureTooLargeError(" ".join(problems), report)
        if problems:
            warnings.warn(ClosureSizeWarning(" ".join(problems), report), stacklevel=_users_level())
        return report if is_over and outcome == "offload" else None

    def _measure(self, trainable: Any, param_space: dict[str, Any] | None) -> Report:
        in_force = min(self.policy.budget_bytes, largest_trainable())
        return dataclasses.replace(measure(trainable, param_space), budget_bytes=in_force)

    def _publish(self, report: Report) -> None:
        for listener in self.listeners:
            listener(report)


def unpicklable_error(report: Report) -> UnpicklableCaptureError | None:
    if found := _paths(report, "unpicklable"):
        return UnpicklableCaptureError(f"Ray cannot pickle {_listed(found)}.", report)
    return None


def _paths(report: Report, code: str) -> list[str]:
    return [paths.shorten(printable(f.path), 160) for f in report.findings if f.code == code]


def _listed(found: list[str]) -> str:
    return found[0] + (f" and {len(found) - 1:,} more" if len(found) > 1 else "")


def _users_level() -> int:
    """The `stacklevel`, for the caller, of the nearest frame outside Ray and this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and _package(frame) in ("ray", "closure_probe"):
        level, frame = level + 1, frame.f_back
    return level


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
