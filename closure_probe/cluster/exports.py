"""Carry out a decision on a task or actor class: export a ticket in place of its code.

The worker loads the real function or class, so options, generators, async methods and restarts
need nothing from us.
"""

from __future__ import annotations

import dataclasses
import functools
import pickle
from typing import Any

from closure_probe import routes
from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster.entry_point import with_obstacles
from closure_probe.cluster.payloads import Payload, PendingCalls, packed, skeleton_of
from closure_probe.compat import ray_core, ray_remote
from closure_probe.errors import ClosureTooLargeError
from closure_probe.guards.decision import Pack, decide
from closure_probe.guards.session import SESSION
from closure_probe.report import Report
from closure_probe.routes import Route
from closure_probe.shipping import Deferred
from closure_probe.worker.tickets import load_task

_DETACHED = "A detached actor can restart after this process has ended, when offloaded data is gone"

State = dict[str, Any]
"""The attributes by which a function or class counts as exported."""


def route_of(remote: Any, options: dict[str, Any]) -> Route:
    """The route of one call of `.remote()`, which has these options."""
    route = dataclasses.replace(
        routes.ACTOR if ray_remote.is_actor_class(remote) else routes.TASK,
        obstacle=_DETACHED if _restarts_detached(options) else None,
        outlives_process=is_detached(options),
        runtime_env=options.get("runtime_env"),
    )
    return with_obstacles(route, ray_remote.PACKING)


def export(remote: Any, decision: Pack) -> None:
    """Export a ticket for `remote`. If it is offloaded, its calls go through an `Export`."""
    state, payload, nested = ray_remote.exported_state(remote), Payload(decision), _Nested()
    try:
        nested.export(remote, state, decision, payload)
        if payload.is_offloaded:
            submit = Export(remote, payload, decision.report)
            submit.calls.is_shared = id(remote) in nested.met
            submit.calls.start()
            ray_remote.route_submissions(remote, submit)
    except BaseException:
        for stored in (payload, *nested.payloads):
            stored.close()
        raise
    SESSION.held_for_good += (stored for stored in nested.payloads if stored.is_offloaded)
    ray_remote.adopt(remote, state)
    for stored in (*nested.payloads, payload):
        stored.announce()


class _Nested:
    """Exports a remote function or class, together with the oversized ones that it captures.

    A task may capture another remote function that nobody has called yet. A worker then exports
    that function itself, and could neither offload nor repair it. So if Ray would refuse it, the
    worker gets a copy that we have exported already, under a new identity. The driver's original is
    decided on at its own first call.
    """

    def __init__(self) -> None:
        self.payloads: list[Payload] = []
        """Those of the copies, which a worker may submit at any time."""
        self.met: set[int] = set()
        self._states: dict[int, State | None] = {}

    def export(self, remote: Any, state: State, decision: Pack, payload: Payload) -> None:
        self._states[id(remote)] = state
        substitute = self._reduce if _may_need_copies(decision) else None
        skeleton = skeleton_of(ray_remote.body(remote), decision, substitute)
        ticket = payload.put(packed(skeleton, decision))
        if payload.is_offloaded and not ray_remote.is_actor_class(remote):
            ticket = pickle.dumps(Deferred(load_task, ticket))
        ray_remote.export(remote, state, ticket)

    def _reduce(self, held: Any) -> tuple[Any, ...] | None:
        if not ray_remote.is_remote(held) or ray_remote.is_exported(held):
            return None
        self.met.add(id(held))
        if id(held) not in self._states:
            self._states[id(held)] = None
            self._export_copy(held)
        state = self._states[id(held)]
        return None if state is None else ray_remote.reduce_with(held, state)

    def _export_copy(self, held: Any) -> None:
        code, route = ray_remote.body(held), route_of(held, {})
        if code is None or ((size := pickled_size(code)) is not None and route.accepts(size)):
            return
        first_pass = FirstPass(reductions.current_or_closed())  # that of the code that holds it
        if isinstance(decision := decide(code, route, owner=held, first_pass=first_pass), Pack):
            self.payloads.append(payload := Payload(decision))
            self.export(held, ray_remote.exported_state(held, new_identity=True), decision, payload)


def _may_need_copies(decision: Pack) -> bool:
    """Whether the code may hold a remote function or class that a worker could not export."""
    if (skeleton := decision.first_pass.skeleton) is None:
        return True
    is_accepted = decision.route.accepts(decision.report.total_bytes)
    return not is_accepted and any(map(ray_remote.is_remote, skeleton.objects()))


class Export:
    """Submits one offloaded function or class, with or without a guard, and holds its payload."""

    def __init__(self, remote: Any, payload: Payload, report: Report) -> None:
        self.calls, self._payload = PendingCalls(payload, self), payload
        self._remote, self._report = remote, report
        self._submit = ray_remote.plain_submit(remote)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self.calls.job != ray_remote.current_job():
            ray_remote.forget_export(self._remote)
            return self._submit(self._remote, *args, **options)
        is_at_risk = is_detached(options) and not self._payload.archive()
        if is_at_risk and _restarts_detached(options):
            raise ClosureTooLargeError(f"This class is offloaded. {_DETACHED}.", self._report)
        submitted = self._submit(self._remote, *args, **options)
        self.calls.add(submitted)
        return submitted

    def __reduce__(self) -> tuple[Any, ...]:
        """Load as Ray's own way to submit.

        The process that loads it may submit at any time, so the payload is archived or kept.
        """
        if not ray_core.is_dry_run() and self.calls.job == ray_remote.current_job():
            self.calls.is_shared = True
            self._payload.archive()
        return functools.partial, (self._submit, self._remote)


def is_detached(options: dict[str, Any]) -> bool:
    return options.get("lifetime") == "detached"


def _restarts_detached(options: dict[str, Any]) -> bool:
    return is_detached(options) and bool(options.get("max_restarts"))
