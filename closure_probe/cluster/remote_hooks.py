"""Tasks and actors, which are reviewed just before Ray would export them.

For a large one we export a small pickle that loads as the real function or class. So the worker
runs the real thing, and options, generators, async methods and restarts need nothing from us.
"""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any

from closure_probe.cluster import gpus
from closure_probe.cluster.detours import Handler
from closure_probe.cluster.keeper import Keeper
from closure_probe.cluster.payload import Payload
from closure_probe.compat import ray_remote
from closure_probe.compat.classes import loaded_class
from closure_probe.errors import ClosureTooLargeError
from closure_probe.report import Report
from closure_probe.submission import route
from closure_probe.submission.route import FindReviewer

_DETACHED = "A detached actor can restart after this process has ended, when offloaded data is gone"

_exporting = threading.RLock()
_being_stored: list[Any] = []  # these count as exported, and yet no worker could load them
_held_for_good: list[Any] = []


def handlers(find: FindReviewer) -> dict[str, Handler]:
    def submit(original: Any, remote: Any, /, *args: Any, **options: Any) -> Any:
        if _being_stored or not ray_remote.is_exported(remote):
            with _exporting:
                _review(remote, options, find)
            if (offloaded := ray_remote.submission_route(remote)) is not None:
                return offloaded.track(original(remote, *args, **options))
        return original(remote, *args, **options)

    return dict.fromkeys((ray_remote.SUBMIT_TASK, ray_remote.SUBMIT_ACTOR), submit)


def _review(remote: Any, options: dict[str, Any], find: FindReviewer) -> None:
    code = ray_remote.body(remote)
    if ray_remote.is_exported(remote) or code is None or _is_not_the_users(code):
        return
    if (reviewer := find(remote)) is None:
        return
    is_actor = ray_remote.is_actor_class(remote)
    obstacle = _DETACHED if _restarts_detached(options) else ""
    report = reviewer.review(code, route.limited("actor" if is_actor else "task", 1, obstacle))
    if report is None:
        return
    if options:
        gpus.check_gpus(options.get("num_gpus") or 0, report)

    def visit(held: Any) -> None:
        """A worker may submit what it captures at any time, and cannot offload it there."""
        if ray_remote.is_remote(held):
            _review(held, {}, find)
            if held is remote or ray_remote.submission_route(held):
                _held_for_good.append(held)

    _being_stored.append(remote)
    try:
        with ray_remote.exporting(remote) as export:
            payload = Payload(ray_remote.body(remote), report, visit)
            # A worker keeps a task's function for good, and a mapping would keep it stored.
            export(payload.redeemer(copy_on_write=is_actor and reviewer.copy_on_write))
        ray_remote.route_submissions(remote, _Offloaded(remote, payload, report))
    finally:
        _being_stored.pop()


def _is_not_the_users(code: Any) -> bool:
    """Tune's actors are reviewed as trainables."""
    trainable = loaded_class("ray.tune.Trainable")
    is_trial = trainable and isinstance(code, type) and issubclass(code, trainable)
    return route.is_rays_own(code) or bool(is_trial and route.tune_runs)


def _restarts_detached(options: dict[str, Any]) -> bool:
    return options.get("lifetime") == "detached" and bool(options.get("max_restarts"))


class _Offloaded:
    """Submits one offloaded function or class, with or without a guard, and holds its payload."""

    def __init__(self, remote: Any, payload: Payload, report: Report) -> None:
        self._remote, self._payload, self._report = remote, payload, report
        self._job = ray_remote.current_job()
        self._submit = ray_remote.plain_submit(remote)
        self._keeper = Keeper(payload)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._job != ray_remote.current_job():
            ray_remote.forget_export(self._remote)
            return self._submit(self._remote, *args, **options)
        if _restarts_detached(options):
            raise ClosureTooLargeError(f"This class is offloaded. {_DETACHED}.", self._report)
        return self.track(self._submit(self._remote, *args, **options))

    def track(self, submitted: Any) -> Any:
        self._keeper.keep_for(submitted)
        return submitted

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker submits plainly. Ray holds the payload for as long as it would any reference."""
        plain = functools.partial(self._submit, self._remote)
        return operator.getitem, ((plain, self._payload.ref), 0)
