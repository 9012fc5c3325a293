"""The values that Tune's schedulers and searchers can give a config, beside its `param_space`.

None of them has a public way to tell. So a name that has moved makes a space unreadable, and that
is an error: a plan that left the space out could say that everything fits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from closure_probe.compat.names import is_a


class Reach(NamedTuple):
    """Values that one key can get."""

    path: tuple[Any, ...]
    domain: Any
    """One of Tune's domains, such as `tune.choice` gives."""
    is_unbounded: bool = False


class Unreadable(Exception):
    """Its text says whose space cannot be read."""


def of_scheduler(scheduler: Any) -> Iterator[Reach]:
    from ray import tune

    if is_a(scheduler, "ray.tune.schedulers.ResourceChangingScheduler"):
        yield from of_scheduler(_held(scheduler, "_base_scheduler"))
    elif is_a(scheduler, "ray.tune.schedulers.pb2.PB2"):
        for path, bounds in _leaves(_held(scheduler, "_hyperparam_bounds")):
            yield Reach(path, _between(*bounds))
    elif is_a(scheduler, "ray.tune.schedulers.PopulationBasedTraining"):
        for path, how in _leaves(_held(scheduler, "_hyperparam_mutations")):
            if isinstance(how, list | tuple):
                yield Reach(path, tune.choice(list(how)))
            else:  # PBT multiplies such a value, again and again
                domain = tune.sample_from(functools.partial(_drawn, how)) if callable(how) else how
                yield Reach(path, domain, is_unbounded=True)
    elif is_a(scheduler, "ray.tune.schedulers.PopulationBasedTrainingReplay"):
        raise Unreadable(type(scheduler).__name__)


def has_own_exploration(scheduler: Any) -> bool:
    """Whether a function of the user's may change any key to anything."""
    scheduler = getattr(scheduler, "_base_scheduler", scheduler)
    return getattr(scheduler, "_custom_explore_fn", None) is not None


def of_searcher(searcher: Any, *, has_param_space: bool) -> Iterator[Reach]:
    """`has_param_space` says that `param_space` has something to search."""
    from ray import tune

    while hasattr(searcher, "searcher"):  # a limiter or a repeater
        searcher = searcher.searcher
    if searcher is None or isinstance(searcher, str):
        return
    name, own = type(searcher).__name__, vars(searcher)
    if name in ("BasicVariantGenerator", "OptunaSearch"):
        for point in _held(searcher, "_points_to_evaluate"):
            yield from (Reach(path, tune.choice([value])) for path, value in _leaves(point))
    space = own.get("_space")
    if name == "BasicVariantGenerator" or (not space and has_param_space):
        return
    if not isinstance(space, Mapping):
        raise Unreadable(name)
    for path, value in _leaves(space):
        if (domain := _domain(value)) is None:
            raise Unreadable(f"{name}, at {'/'.join(map(str, path))}")
        yield Reach(path, domain)


def _domain(value: Any) -> Any:
    """Tune's domain for one of Optuna, Hyperopt or bayesian-optimization, or None."""
    from ray import tune

    if is_a(value, "optuna.distributions.CategoricalDistribution"):
        return tune.choice(list(value.choices))
    if is_a(value, "optuna.distributions.BaseDistribution"):
        return _between(value.low, value.high)
    if is_a(value, "hyperopt.pyll.Apply"):
        from hyperopt.pyll.stochastic import sample
        from numpy.random import default_rng

        return tune.sample_from(
            functools.partial(_drawn, functools.partial(sample, value, default_rng(0)))
        )
    if type(value) is tuple and len(value) == 2:
        return _between(*value)
    return tune.choice([value]) if isinstance(value, int | float | str | None) else None


def _between(low: Any, high: Any) -> Any:
    from ray import tune

    is_whole = isinstance(low, int) and isinstance(high, int)
    return tune.randint(low, high + 1) if is_whole else tune.uniform(low, high)


def _drawn(draw: Any, _spec: object) -> Any:
    return draw()


def _held(owner: object, name: str) -> Any:
    if name not in vars(owner):
        raise Unreadable(type(owner).__name__)
    return vars(owner)[name]


def _leaves(
    space: Mapping[Any, Any], above: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for name, value in space.items():
        path = (*above, *name.split("/")) if isinstance(name, str) else (*above, name)
        if isinstance(value, Mapping):
            yield from _leaves(value, path)
        else:
            yield path, value
