"""Handlers for Ray Train, Data and RLlib. They measure, repair and share, and never offload."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from closure_probe.capture.sizing.counter import has_users_pickling_code
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.envelope import enclosed
from closure_probe.cluster.late_code import LateCode
from closure_probe.cluster.worker import proxies, results
from closure_probe.cluster.worker.proxies import Fetch
from closure_probe.compat import ray_core, ray_libraries
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.routes import ENVIRONMENT, MAP_FUNCTION, TRAINING_LOOP, Route
from closure_probe.submission import failures
from closure_probe.submission.decision import Decision, Enclose, Submit, decide
from closure_probe.submission.session import SESSION

TRAIN = EntryPoint("Train", "ray.train.v2.api.data_parallel_trainer", ray_libraries.TRAIN_NAMES)
TRAIN_V1 = EntryPoint(
    "Train V1",
    "ray.train.data_parallel_trainer",
    ray_libraries.TRAIN_V1_NAMES,
    [ray_libraries.TRAIN_V1_PACKING],
)
DATA = EntryPoint("Data", "ray.data")
RLLIB = EntryPoint("RLlib", "ray.rllib.algorithms.algorithm")
LIBRARIES = TRAIN_V1, TRAIN, DATA, RLLIB


_MAP_ARGUMENTS = ("fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")


@TRAIN_V1.intercepts(ray_libraries.TRAIN_V1_FIT)
def _fit_v1(fit: Any, trainer: Any, /) -> Any:
    can_enclose = not ray_libraries.TRAIN_V1_PACKING.why_lost()
    return _fit(fit, trainer, dataclasses.replace(TRAINING_LOOP, can_enclose=can_enclose))


@TRAIN.intercepts(ray_libraries.TRAIN_FIT)
def _fit(fit: Any, trainer: Any, /, route: Route = TRAINING_LOOP) -> Any:
    loop, config = ray_libraries.training_loop(trainer)
    beside = {"train_loop_config": config} if config else {}
    decision, fetch = _enclosed(loop, beside, route)
    if fetch:
        # Train's own records and callbacks keep the settings, and the loop brings all of it.
        shown = {k: v for k, v in (config or {}).items() if type(v) in (int, float, bool, str)}
        proxy = proxies.training_loop(loop, fetch, [*beside])
        trainer = ray_libraries.with_training_loop(trainer, proxy, shown)
        decision.first_pass.forget()
    with decision.first_pass.lent():
        return fit(trainer)


@DATA.intercepts(
    *(f"ray.data.dataset:Dataset.{name}" for name in ("map_batches", "map", "flat_map", "filter")),
    "ray.data.grouped_data:GroupedData.map_groups",
)
def _map(apply: Any, dataset: Any, /, fn: Any = None, *args: Any, **options: Any) -> Any:
    beside = {name: options[name] for name in _MAP_ARGUMENTS if options.get(name) is not None}
    route = dataclasses.replace(MAP_FUNCTION, runtime_env=options.get("runtime_env"))
    terms = SESSION.terms_for(fn) if callable(fn) and not ray_core.is_rays_own(fn) else None
    is_watched = bool(terms and terms.settings)
    if fetch := _taken_later(fn, beside, route):
        fn = proxies.map_function(fn, fetch, [*beside])
        options = {name: value for name, value in options.items() if name not in beside}
    if is_watched and apply.__name__ != "filter":
        fn = results.checked(fn)
    return apply(dataset, fn, *args, **options)


@DATA.intercepts("ray.data.dataset:Dataset.add_column")
def _add_column(add: Any, dataset: Any, /, col: str, fn: Any, *args: Any, **options: Any) -> Any:
    route = dataclasses.replace(MAP_FUNCTION, runtime_env=options.get("runtime_env"))
    if fetch := _taken_later(fn, {}, route):
        fn = proxies.function(fn, fetch)
    return add(dataset, col, fn, *args, **options)


@RLLIB.intercepts(ray_libraries.ENVIRONMENT_LOOKUP)
def _look_up_environment(look_up: Any, /, env_specifier: Any, config: Any) -> Any:
    if isinstance(env_specifier, type) and ray_libraries.has_remote_runners(config):
        beside = {"env_config": config.env_config} if config.env_config else {}
        if not ray_core.is_rays_own(env_specifier):
            both = _with(env_specifier, beside)
            decide(both, ENVIRONMENT, owner=env_specifier, is_pickled_next=False)
    return look_up(env_specifier, config)


def _with(code: Any, beside: dict[str, Any]) -> Any:
    return functools.partial(code, **beside) if beside else code


def _enclosed(code: Any, beside: dict[str, Any], route: Route) -> tuple[Decision, Fetch | None]:
    """Decide on `code` with the data `beside` it. If we pack them, return what fetches both."""
    if not callable(code) or ray_core.is_rays_own(code):
        return Submit(), None
    both = _with(code, beside)
    if not isinstance(decision := decide(both, route, owner=code), Enclose):
        return decision, None
    try:
        return decision, enclosed(both, decision)
    except Exception as error:
        failures.pass_unmoved(error, decision.report, route)
        return decision, None


def _taken_later(code: Any, beside: dict[str, Any], route: Route) -> LateCode | None:
    """Report on a function that Ray Data will pickle only when the dataset runs.

    The result stands for the code and the data `beside` it. It is None if Ray can take them as is.
    """
    terms = SESSION.terms_for(code)
    if terms is None or not callable(code) or ray_core.is_rays_own(code):
        return None
    both, settings = _with(code, beside), terms.settings
    if settings and has_users_pickling_code(both):  # that may run only when Ray would run it
        return LateCode(both, route, settings, None, undecided=terms)
    try:
        decision = decide(both, route, owner=code, is_pickled_next=False)
    except UnpicklableCaptureError:
        if settings is None or settings.on_oversize == "raise":
            raise
        return LateCode(both, route, settings, None)  # it may pickle by then
    if isinstance(decision, Enclose):
        return LateCode(both, route, decision.settings, decision.report)
    if settings and (settings.changes_pickle or settings.share):
        return LateCode(both, route, settings, None)
    return None
