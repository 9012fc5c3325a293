"""Hook Ray's entry points while anything needs them, each as the program imports it."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from closure_probe.cluster import core, libraries, serve, tune
from closure_probe.compat import names, ray_core
from closure_probe.guards.session import SESSION, Watch
from closure_probe.settings import Settings
from closure_probe.worker.detours import intercepted, is_interceptable, on_import

ENTRY_POINTS = {
    library.module: library for library in (core.CORE, tune.TUNE, *libraries.LIBRARIES, serve.SERVE)
}


@contextlib.contextmanager
def watched(watch: Watch) -> Iterator[None]:
    """Have `watch` see all that is submitted to Ray during the block."""
    if not ray_core.is_installed():
        raise ImportError(
            "Guarding needs Ray, from the extra closure-probe[ray]. "
            "Install it with: pip install 'ray[tune]'"
        )
    try:
        acquire(watch)
        with SESSION.watching(watch):
            yield
    finally:
        SESSION.release_hooks(watch)


def guard_this_worker(settings: dict[str, Any]) -> None:
    """Open the guard that has followed into a trial, unless the trial has its own."""
    with SESSION.lock:
        if not SESSION.watches:
            SESSION.installed.enter_context(watched(Watch(Settings(**settings), lambda _: None)))


def acquire(user: object) -> None:
    """Keep Ray hooked until `SESSION.release_hooks(user)`."""
    with SESSION.lock:
        is_first = not SESSION.hook_users
        SESSION.hook_users.add(user)
        if is_first:
            SESSION.hooked = {
                module: [*library.handlers] for module, library in ENTRY_POINTS.items()
            }
            SESSION.hooks.enter_context(on_import(ENTRY_POINTS, _hook))


def _hook(module: str) -> None:
    """Intercept what can be intercepted in one part of Ray, and warn of all that cannot."""
    entry_point = ENTRY_POINTS[module]
    if moved := names.missing(entry_point.needs):
        _warn(entry_point.title, moved, "")
        return
    for name, handler in entry_point.handlers.items():
        if _can_intercept(name):
            SESSION.hooks.enter_context(intercepted(names.resolve(name), handler))
        else:
            _warn(f"{entry_point.title} fully", [name], "It does not see the calls of that. ")
    for feature in entry_point.features:
        if moved := names.missing(feature.names):
            _warn(f"{entry_point.title} fully", moved, f"It cannot {feature.task}. ")


def _can_intercept(name: str) -> bool:
    return not names.missing([name]) and is_interceptable(names.resolve(name))


def _warn(unguarded: str, moved: list[str], loss: str) -> None:
    loaded = (library for module, library in ENTRY_POINTS.items() if module in sys.modules)
    working = [
        library.title
        for library in loaded
        if not names.missing(library.needs) and any(map(_can_intercept, library.handlers))
    ]
    guards = f"""{", ".join(working)} with on_oversize="raise" or "warn"; """ if working else ""
    warnings.warn(
        f"closure_probe is not guarding {unguarded}, because {names.have_moved(moved)}. {loss}"
        f"What still works: {guards}measure(); and the closure_budget fixture. "
        "A later closure_probe may support this Ray.",
        RuntimeWarning,
        stacklevel=1,
    )
