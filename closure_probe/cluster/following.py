"""Have a guard's settings follow into the trials of a run.

The trainable stays as it is. The settings ride on an argument of each trial's actor, which loads as
itself, and starts `worker/follower.py` as it does.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from closure_probe.guards.session import SESSION
from closure_probe.settings import Settings
from closure_probe.shipping import Deferred, after
from closure_probe.worker.follower import follow

_start: contextvars.ContextVar[Deferred | None] = contextvars.ContextVar("start", default=None)


@contextlib.contextmanager
def into_trials(settings: Settings | None) -> Iterator[None]:
    """Have the trials that this thread starts during the block follow `settings`."""
    start = _start.get()
    if settings and any(
        (settings.on_oversize == "offload", settings.repair, settings.share, settings.trace_memory)
    ):
        start = Deferred(follow, _for_trial(settings), SESSION.hooked)
    token = _start.set(start)
    try:
        yield
    finally:
        _start.reset(token)


def with_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a trial's actor, of which one may now bring the settings."""
    # Ray sends a dict, such as the config, in another way than it sends what holds one.
    name = next((name for name, value in arguments.items() if type(value) is not dict), None)
    if name is None or not _start.get():
        return arguments
    return {**arguments, name: after(_start.get(), arguments[name])}


def _for_trial(settings: Settings) -> dict[str, Any]:
    """A trial is never refused or warned for its size, and `leave` named the driver's paths."""
    budget = settings.budget_bytes if settings.on_oversize == "offload" else sys.maxsize
    own = {"given_budget": budget, "given_outcome": "offload", "leave": ()}
    return dataclasses.asdict(settings) | own
