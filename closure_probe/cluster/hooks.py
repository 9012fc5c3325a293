"""Every entry point of Ray that is guarded. Each is hooked once its module is imported."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from closure_probe.cluster import library_hooks
from closure_probe.cluster.detours import Handler, intercepted, is_interceptable
from closure_probe.cluster.imports import on_import
from closure_probe.compat import names, ray_core, ray_remote, ray_tune
from closure_probe.submission.route import FindReviewer

Handlers = Mapping[str, Handler]
"""By the name of the function that each intercepts."""


class EntryPoint(NamedTuple):
    title: str
    handlers: Callable[[FindReviewer], Handlers]
    needs: Sequence[str] = ()


def _remote_handlers(find: FindReviewer) -> Handlers:
    from closure_probe.cluster.remote_hooks import handlers

    return handlers(find)


def _tune_handlers(find: FindReviewer) -> Handlers:
    from closure_probe.cluster.tune_hooks import handlers

    return handlers(find)


ENTRY_POINTS = {
    "ray": EntryPoint("tasks and actors", _remote_handlers, (*ray_core.NAMES, *ray_remote.NAMES)),
    "ray.tune": EntryPoint("Tune", _tune_handlers, (*ray_core.NAMES, *ray_tune.NAMES)),
    "ray.train.base_trainer": EntryPoint("Train V1", library_hooks.train_v1),
    "ray.train.v2.api.data_parallel_trainer": EntryPoint("Train", library_hooks.train),
    "ray.data": EntryPoint("Data", library_hooks.data),
    "ray.serve": EntryPoint("Serve", library_hooks.serve),
}


@contextlib.contextmanager
def installed(find: FindReviewer) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(on_import(ENTRY_POINTS, functools.partial(_hook, hooks, set(), find)))
        yield


def _hook(hooks: contextlib.ExitStack, hooked: set[str], find: FindReviewer, module: str) -> None:
    entry_point = ENTRY_POINTS[module]
    if moved := _moved(entry_point, find):
        loaded = [each for name, each in ENTRY_POINTS.items() if name in sys.modules]
        working = [each.title for each in loaded if each.title in hooked or not _moved(each, find)]
        warnings.warn(
            f"closure_probe is not guarding {entry_point.title}, because this Ray has moved or "
            f"replaced {', '.join(moved)}. What still works: "
            f"{', '.join([*working, 'measure()', 'closure_budget'])}. Upgrade closure-probe.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    hooked.add(entry_point.title)
    for name, handler in entry_point.handlers(find).items():
        hooks.enter_context(intercepted(names.resolve(name), handler))


def _moved(entry_point: EntryPoint, find: FindReviewer) -> list[str]:
    try:
        hooked = list(entry_point.handlers(find))
    except ImportError as error:
        return [str(error)]
    moved = names.missing([*entry_point.needs, *hooked])
    return moved or [name for name in hooked if not is_interceptable(names.resolve(name))]
