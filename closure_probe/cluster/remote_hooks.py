"""Tasks and actors, which are reviewed just before Ray would export them.

For a large one we export a small pickle that loads as the real function or class. So the worker
runs the real thing, and options, generators, async methods and restarts need nothing from us.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from closure_probe.cluster import gpus
from closure_probe.cluster.entry_point import EntryPoint, exported_route
from closure_probe.cluster.keeper import Keeper
from closure_probe.cluster.payload import Payload
from closure_probe.compat import ray_core, ray_remote
from closure_probe.compat.classes import loaded_class
from closure_probe.errors import ClosureTooLargeError
from closure_probe.report import Report
from closure_probe.report.wording import remedy
from closure_probe.submission.decision import Offload, decide
from closure_probe.submission.route import Route
from closure_probe.submission.session import SESSION
from closure_probe.tree import Wording

CORE = EntryPoint("tasks and actors", "ray", (*ray_core.NAMES, *ray_remote.NAMES))

_DETACHED = "A detached actor can restart after this process has ended, when offloaded data is gone"


@CORE.intercepts(ray_remote.SUBMIT_TASK, ray_remote.SUBMIT_ACTOR)
def _submit(original: Any, remote: Any, /, *args: Any, **options: Any) -> Any:
    if SESSION.being_stored or not ray_remote.is_exported(remote):
        with SESSION.exporting:
            _review(remote, options)
        if (offloaded := ray_remote.submission_route(remote)) is not None:
            return offloaded.track(original(remote, *args, **options))
    return original(remote, *args, **options)


def _review(remote: Any, options: dict[str, Any]) -> None:
    code = ray_remote.body(remote)
    if ray_remote.is_exported(remote) or code is None or not _is_the_users(code):
        return
    decision = decide(code, _route(remote, options), owner=remote)
    if not isinstance(decision, Offload):
        return
    if options:
        gpus.check_gpus(options.get("num_gpus") or 0, decision.report)

    def visit(held: Any) -> None:
        """A worker may submit what it captures at any time, and cannot offload it there."""
        if ray_remote.is_remote(held):
            _review(held, {})
            if held is remote or ray_remote.submission_route(held):
                SESSION.held_for_good.append(held)

    SESSION.being_stored.append(remote)
    try:
        with ray_remote.exporting(remote) as export:
            payload = Payload(ray_remote.body(remote), decision.report, visit)
            # A worker keeps a task's function for good, and a mapping would keep it stored.
            shares = ray_remote.is_actor_class(remote) and decision.settings.copy_on_write
            export(payload.redeemer(copy_on_write=shares))
        ray_remote.route_submissions(remote, _Offloaded(remote, payload, decision.report))
    finally:
        SESSION.being_stored.pop()


def _route(remote: Any, options: dict[str, Any]) -> Route:
    is_actor = ray_remote.is_actor_class(remote)
    subject, what = ("actor", "an actor's class") if is_actor else ("task", "a task's function")
    wording = Wording(f"Ray's limit for {what} is {{limit}}.", remedy(subject, can_offload=True))
    return exported_route(subject, wording, obstacle=_DETACHED * _restarts_detached(options))


def _is_the_users(code: Any) -> bool:
    """False for what Ray made, and for a run's actors, which were decided on as trainables."""
    trainable = loaded_class("ray.tune.Trainable")
    is_trial = trainable and isinstance(code, type) and issubclass(code, trainable)
    return not ray_core.is_rays_own(code) and not (is_trial and SESSION.running)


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
