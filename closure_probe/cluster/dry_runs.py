"""Run a program up to its first submission, or up to its first search."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from closure_probe.cluster import hooks
from closure_probe.guards.session import Watch
from closure_probe.guards.stored import UNSTORED
from closure_probe.report import Report
from closure_probe.settings import Settings
from closure_probe.worker.detours import intercepted, on_import

T = TypeVar("T")


class _Submitted(BaseException):
    """Ends the program. Its own `except Exception` does not catch this."""


def first_report(program: Callable[[], object]) -> Report | None:
    """The report on the first code that `program` submits, or None if it ends without any."""
    reports: list[Report] = []

    def stop(report: Report) -> None:
        if report.subject not in ("parameter", "config value") or report.paths_with("unpicklable"):
            reports.append(report)
            raise _Submitted

    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.watched(Watch(None, stop)))
        stack.enter_context(on_import(["ray"], lambda _: _disarm(stack)))
        with contextlib.suppress(_Submitted):
            program()
    return reports[0] if reports else None


def at_first_search(
    program: Callable[[], object], settings: Settings, act: Callable[[Any, dict[str, Any]], T]
) -> T | None:
    """Call `act` in place of the program's first `tune.run` or `fit`, and end the program there."""
    results: list[T] = []

    def stop(trainable: Any, options: dict[str, Any]) -> None:
        results.append(act(trainable, options))
        raise _Submitted

    with tempfile.TemporaryDirectory() as folder:
        watch = Watch(settings, lambda _: None, on_search=stop, results_folder=folder)
        with hooks.watched(watch), contextlib.suppress(_Submitted):
            program()
    return results[0] if results else None


def _disarm(stack: contextlib.ExitStack) -> None:
    """Have `ray.init` do nothing, and `ray.put` give a reference to nothing."""
    import ray

    def init(_init: Any, /, *args: Any, **options: Any) -> Any:
        return contextlib.nullcontext()

    def put(_put: Any, /, value: object, **options: Any) -> Any:
        ref = ray.ObjectRef.from_random()
        UNSTORED[ref.binary()] = value
        return ref

    stack.callback(UNSTORED.clear)
    stack.enter_context(intercepted(ray.init, init))
    stack.enter_context(intercepted(ray.put, put))
