"""The warnings and log lines by which a guard tells the user what it did."""

from __future__ import annotations

import contextlib
import contextvars
import difflib
import itertools
import logging
import sys
import types
import warnings
from collections.abc import Iterator

from closure_probe.display import printable, shorten
from closure_probe.errors import ClosureSizeWarning
from closure_probe.paths import Path
from closure_probe.report import Report
from closure_probe.report.text import enumerated, share_offer, sharing
from closure_probe.routes import Route
from closure_probe.sizes import format_size

ONLY_IF_PORTABLE = " On this way, things are repaired only inside closure_probe.portable()."

_NAMED_CULPRITS, _NAMED_REPAIRS = 6, 12

_said: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)

logger = logging.getLogger("closure_probe")


def warn_of_size(headline: str, report: Report | None) -> None:
    warnings.warn(ClosureSizeWarning(headline, report), stacklevel=_users_level())


def warn_of_stepping_aside(route: Route, reason: str, report: Report | None = None) -> None:
    taker = "Ray" if route.is_rays else "your pickler"
    headline = f"closure_probe left the {route.subject} to {taker} as it is. {reason.rstrip('.')}."
    warn_of_size(printable(headline), report)


def warn_of_unmatched(patterns: list[str], report: Report) -> None:
    for pattern in patterns:
        nodes = [node.path for node in itertools.islice(report.root.walk(), 2000)]
        close = difflib.get_close_matches(pattern, [*nodes, *report.left_behind[:2000]], n=1)
        hint = f"Did you mean {close[0]}?" if close else "Numbers and None have no path."
        if close == [pattern]:
            hint = "That is only a part of its holder's data, as a column is. Take it out yourself."
        headline = f"The pattern {pattern} in leave= matches nothing in {report.name}. {hint}"
        warn_of_size(printable(headline), None)


def warn_of_out_of_reach(named: list[Path], report: Report) -> None:
    if named:
        headline = (
            f"leave= cannot take {listed([*map(str, named)])} out of {report.name}, because its "
            "holder pickles it in a form of its own. Name that holder instead."
        )
        warn_of_size(printable(headline), None)


def log_repairs(report: Report, differences: list[str]) -> None:
    done = (("rebuilds", report.rebuilt), ("leaves behind", report.left_behind))
    said = [f"{verb} {enumerated(found, _NAMED_REPAIRS)}" for verb, found in done if found]
    if said or differences:
        what = "; and ".join(said) or "changes nothing"
        log(" ".join([f"For {report.name}, closure_probe {what}.", *differences]))


def log_finding(report: Report, code: str) -> None:
    """Log the first finding that has `code`, if there is one."""
    if first := next((finding for finding in report.findings if finding.code == code), None):
        log(f"closure_probe, on {first.path} in {report.name}: {first.message} {first.fix}")


def log_unloadable(report: Report) -> None:
    if found := report.paths_with("unloadable"):
        first = next(finding for finding in report.findings if finding.code == "unloadable")
        log(f"closure_probe expects workers to fail at loading {listed(found)}. {first.fix}")


def log_moved(report: Report, stored_bytes: int, from_gpus: int, on_gpu: int) -> None:
    staying = {id(report.root), *map(id, report.param_space.walk() if report.param_space else ())}
    moved = [node for node in report.culprits if id(node) not in staying]
    names = [f"{shorten(n.path, 60)} ({format_size(n.bytes)})" for n in moved]
    if len(names) > _NAMED_CULPRITS:
        names[_NAMED_CULPRITS:] = ["..."]
    what = f"a value in {report.name}'s config" if report.subject == "config value" else report.name
    is_shared = moved and report.subject != "task"  # a task's worker takes a copy
    shared = f" Workers on a node {sharing(report, moved)}" if is_shared else ""
    staged = f" {format_size(from_gpus)} came from GPUs, through a copy in this process's memory"
    grown = f", and takes {format_size(on_gpu)} on each worker's GPU" if on_gpu > from_gpus else ""
    log(
        f"closure_probe moved {what} to the object store, where it takes "
        f"{format_size(stored_bytes)}{': ' if names else ''}{', '.join(names)}."
        f"{shared}{staged + grown + '.' if from_gpus else ''}{_offer(report)}"
    )


def log_left_to_ray(report: Report) -> None:
    culprits = [node.path for node in report.culprits]
    mostly = f", most of it at {listed(culprits)}" if culprits else ""
    log(
        f"closure_probe left {report.name} to Ray, which keeps a {report.subject} in the object "
        f"store itself. It takes {format_size(report.total_bytes)}{mostly}.{_offer(report)}"
    )


def log_shared(report: Report) -> None:
    what = f"a parameter of {report.name}" if report.subject == "parameter" else report.name
    log(
        f"closure_probe packed {what}, which takes {format_size(report.total_bytes)} in the object "
        f"store. Workers on a node {sharing(report, report.culprits)}"
    )


def log_share_offer(report: Report) -> None:
    if offer := _offer(report):
        log(f"closure_probe, on {report.name}:{offer}")


def log_nothing_seen(started: str) -> None:
    log(
        f"closure_probe's guard saw nothing submitted to Ray, but the program started {started}. "
        "To measure and repair what goes there, wrap it in closure_probe.portable()."
    )


def _offer(report: Report) -> str:
    return f" {offer}" if (offer := share_offer(report)) else ""


def listed(found: list[str]) -> str:
    """The first of some paths, and how many follow."""
    first = shorten(printable(found[0]), 160)
    return first + (f" and {len(found) - 1:,} more" if len(found) > 1 else "")


@contextlib.contextmanager
def kept_in_notebook() -> Iterator[None]:
    """In a notebook, log the block's lines again after it, since Tune clears the cell."""
    if "ipykernel" not in sys.modules:
        yield
        return
    token = _said.set([])
    try:
        yield
    finally:
        lines = _said.get() or []
        _said.reset(token)
        for line in lines:
            log(line)


def log(line: str) -> None:
    logger.warning("%s", printable(line))
    if (lines := _said.get()) is not None:
        lines.append(line)


def _users_level() -> int:
    """The `stacklevel`, for the caller, of the nearest frame outside Ray and this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and _package(frame) in ("ray", "closure_probe", "contextlib"):
        level, frame = level + 1, frame.f_back
    return level


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
