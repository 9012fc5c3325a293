"""Handlers for Ray Train, Data and RLlib. They measure, repair and share, and never offload."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

from closure_probe.capture.objects.wrappers import file_of, layers, name_of
from closure_probe.capture.sizing.counter import has_users_pickling_code
from closure_probe.cluster import trial_traces
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.forwarders import forwarder, forwarding_class
from closure_probe.cluster.payloads import enclosed
from closure_probe.compat import ray_core, ray_libraries
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.guards.decision import Decision, Enclose, Submit, decide, pass_unmoved
from closure_probe.guards.session import SESSION, Terms
from closure_probe.report import Report
from closure_probe.routes import ENVIRONMENT, MAP_FUNCTION, TRAINING_LOOP, Route
from closure_probe.worker import functions, results
from closure_probe.worker import trainables as in_worker
from closure_probe.worker.functions import LazyCode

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

Fetch = Callable[[], Any]
"""Returns the code, as by unpickling it."""

_MAP_ARGUMENTS = ("fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs")


@TRAIN_V1.intercepts(ray_libraries.TRAIN_V1_FIT)
def _fit_v1(fit: Any, trainer: Any, /) -> Any:
    can_enclose = not ray_libraries.TRAIN_V1_PACKING.why_lost()
    return _fit(fit, trainer, dataclasses.replace(TRAINING_LOOP, can_enclose=can_enclose))


@TRAIN.intercepts(ray_libraries.TRAIN_FIT)
def _fit(fit: Any, trainer: Any, /, route: Route = TRAINING_LOOP) -> Any:
    for watch in SESSION.own_watches():
        if watch.on_search:
            watch.on_search(trainer, {})
    loop, config = ray_libraries.training_loop(trainer)
    beside = {"train_loop_config": config} if config else {}
    decision, fetch = _enclosed(loop, beside, route)
    if fetch:
        # Train's own records and callbacks keep the settings, and the loop brings all of it.
        shown = {k: v for k, v in (config or {}).items() if type(v) in (int, float, bool, str)}
        proxy = _lazy_loop(loop, LazyCode(fetch, [*beside]))
        trainer = ray_libraries.with_training_loop(trainer, proxy, shown)
        decision.first_pass.forget()
    with decision.first_pass.lent(), _traced(trainer, loop, config) as trainer:
        return fit(trainer)


@contextlib.contextmanager
def _traced(trainer: Any, own_loop: Any, own_config: Any) -> Iterator[Any]:
    """Yield `trainer`, or under `trace_memory` a copy whose workers leave their traces."""
    terms = SESSION.terms_for(own_loop) if callable(own_loop) else None
    if (
        not (terms and terms.settings and terms.settings.trace_memory)
        or ray_core.OFFLOADING.why_lost()
    ):
        yield trainer
        return
    loop, config = ray_libraries.training_loop(trainer)
    count = ray_libraries.most_workers(trainer.scaling_config)
    with trial_traces.collected_from_workers(count, own_config) as run:
        proxy = forwarder(partial(in_worker.trace_worker, run, file_of(own_loop), loop))
        # Train counts the parameters.
        proxy.__signature__ = inspect.signature(
            (lambda config: None) if takes_config(loop) else lambda: None
        )
        yield ray_libraries.with_training_loop(trainer, _named_like(loop, proxy), config)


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
        fn = _lazy_mapper(fn, LazyCode(fetch, [*beside]))
        options = {name: value for name, value in options.items() if name not in beside}
    if is_watched and apply.__name__ != "filter":
        fn = _checked(fn)
    return apply(dataset, fn, *args, **options)


@DATA.intercepts("ray.data.dataset:Dataset.add_column")
def _add_column(add: Any, dataset: Any, /, col: str, fn: Any, *args: Any, **options: Any) -> Any:
    route = dataclasses.replace(MAP_FUNCTION, runtime_env=options.get("runtime_env"))
    if fetch := _taken_later(fn, {}, route):
        fn = lazy_function(fn, fetch)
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
    return partial(code, **beside) if beside else code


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
        pass_unmoved(error, decision)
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
        return LateCode(both, route, terms, None)
    try:
        decision = decide(both, route, owner=code, is_pickled_next=False)
    except UnpicklableCaptureError as error:
        if settings is None or settings.on_oversize == "raise":
            raise
        return LateCode(both, route, terms, cast(Report, error.report))  # it may pickle by then
    if isinstance(decision, Enclose) or (settings and (settings.changes_pickle or settings.share)):
        return LateCode(both, route, terms, decision.report)
    return None


class LateCode:
    """Code that is packed only when Ray pickles it, as Ray Data does each time that a dataset runs.

    Calling it returns the code. It loads as a function that does so in the worker.
    """

    closure_probe_pickles_others = True  # see `reductions.PICKLES_OTHERS`

    def __init__(self, code: Any, route: Route, terms: Terms, told: Report | None) -> None:
        """`terms` are those under which it was given, and `told` is the report on it so far."""
        self._code, self._route, self._terms, self._told = code, route, terms, told

    def __call__(self) -> Any:
        return self._code

    def __reduce__(self) -> tuple[Any, ...]:
        decision = decide(self._code, self._route, terms=self._terms, told=self._told)
        self._told = decision.report or self._told
        if isinstance(decision, Enclose):
            return partial, (enclosed(self._code, decision),)
        code = self._code
        if skeleton := decision.first_pass.skeleton:
            code = skeleton.deferred()
        return partial, (operator.getitem, (code,), 0)


# What Ray gets in place of the user's code. `worker/` has what these functions and classes do.


def lazy_function(code: Any, fetch: Fetch) -> Any:
    """A function that does what `code` does, and fetches it at the first call."""
    return _named_like(code, forwarder(LazyCode(fetch), code))


def takes_config(loop: Any) -> bool:
    parameters = inspect.signature(loop).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return any(p.default is p.empty and p.kind not in variadic for p in parameters)


def _lazy_loop(loop: Any, lazy: LazyCode) -> Any:
    """A loop that brings its own config, where the pickle has one."""
    proxy = forwarder(partial(functions.train, lazy, takes_config(loop)))
    proxy.__signature__ = inspect.signature(lambda config: None)  # Train counts the parameters
    return _named_like(loop, proxy)


def _lazy_mapper(fn: Any, lazy: LazyCode) -> Any:
    """A function or class for Ray Data that brings its own arguments."""
    if not isinstance(fn, type):
        return _named_like(fn, forwarder(partial(functions.map_item, lazy), fn))
    methods = {
        "__init__": partial(functions.construct_mapper, lazy),
        "__call__": partial(functions.call_mapper, lazy),
    }
    return forwarding_class(fn, object, methods)


def _checked(fn: Any) -> Any:
    """A function or class that does what `fn` does, and names a result that cannot be pickled."""
    called = fn.__call__ if isinstance(fn, type) else fn
    if inspect.iscoroutinefunction(called) or inspect.isasyncgenfunction(called):
        return fn
    checker = results.Checker(_name(fn))
    if not isinstance(fn, type):
        return _named_like(fn, forwarder(partial(checker, fn)))
    methods: dict[str, Any] = {
        "__init__": partial(results.construct, fn),
        "__call__": partial(results.call, checker),
        "__getattr__": results.get_attribute,
    }
    return forwarding_class(fn, object, methods)


def _name(code: Any) -> str:
    return getattr(code, "__name__", None) or name_of(layers(code)[-1])


def _named_like(code: Any, proxy: Any) -> Any:
    proxy.__name__ = _name(code)
    return proxy
