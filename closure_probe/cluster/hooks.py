"""Hook Ray's entry points while anything needs them, each as the program imports it."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator

from closure_probe.cluster import library_hooks, remote_hooks, tune_hooks
from closure_probe.cluster.detours import intercepted, is_interceptable, is_intercepted
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.imports import on_import
from closure_probe.compat import names, ray_core, ray_store
from closure_probe.submission.session import SESSION, Watch

ENTRY_POINTS = {
    each.module: each for each in (remote_hooks.CORE, tune_hooks.TUNE, *library_hooks.LIBRARIES)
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


def acquire(user: object) -> None:
    """Keep Ray hooked until `SESSION.release_hooks(user)`."""
    with SESSION.lock:
        is_first = not SESSION.hook_users
        SESSION.hook_users.add(user)
        if is_first:
            SESSION.hooks.enter_context(on_import(ENTRY_POINTS, _hook))


def _hook(module: str) -> None:
    entry_point = ENTRY_POINTS[module]
    if moved := _moved(entry_point):
        _warn_unguarded(entry_point, moved)
        return
    if entry_point is remote_hooks.CORE:
        ray_store.check()
    for name, handler in entry_point.handlers.items():
        SESSION.hooks.enter_context(intercepted(names.resolve(name), handler))


def _moved(entry_point: EntryPoint) -> list[str]:
    """The names that `entry_point` needs, and that this Ray lacks or has changed."""
    hooked = entry_point.handlers
    return names.missing(dict.fromkeys([*entry_point.needs, *hooked])) or [
        name for name in hooked if not is_interceptable(names.resolve(name))
    ]


def _is_hooked(entry_point: EntryPoint) -> bool:
    hooked = entry_point.handlers
    return not names.missing(hooked) and all(is_intercepted(names.resolve(n)) for n in hooked)


def _warn_unguarded(entry_point: EntryPoint, moved: list[str]) -> None:
    loaded = (each for module, each in ENTRY_POINTS.items() if module in sys.modules)
    working = [each.title for each in loaded if _is_hooked(each) or not _moved(each)]
    warnings.warn(
        f"closure_probe is not guarding {entry_point.title}, because this Ray has moved or "
        f"replaced {', '.join(moved)}. What still works: "
        f"{', '.join([*working, 'measure()', 'the closure_budget fixture'])}. "
        "A later closure_probe may support this Ray.",
        RuntimeWarning,
        stacklevel=1,
    )
