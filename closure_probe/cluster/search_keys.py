"""Read the keys of a Tune `param_space`, and make a config from a value for each."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from closure_probe.cluster.search_spaces import has_search, is_domain
from closure_probe.compat import ray_tune
from closure_probe.compat.ray_searchers import Reach
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.plan import Key, Values
from closure_probe.worker.labels import LOOK_INSIDE, Keys, replaced

_DRAWS, _MOST_DRAWN_OPTIONS = 400, 20


class Space:
    """A `param_space` and its keys. A `sample_from` that follows from other keys is no key."""

    def __init__(self, param_space: dict[str, Any], beside: Iterable[Reach] = ()) -> None:
        """`beside` is what a scheduler or a searcher adds."""
        self._space, self.keys = param_space, list[Key]()
        self._derived: dict[Keys, Any] = {}
        self._added: set[Keys] = set()
        """The keys that a scheduler or a searcher sets, whether or not `param_space` has them."""
        domains: dict[Keys, Any] = {}
        _filled(param_space, domains.setdefault)
        samplers = {}
        with _seeded():
            for path, domain in domains.items():
                if ray_tune.stays_on_driver(domain):
                    samplers[path] = domain.func
                else:
                    self.keys.append(_key(path, domain))
            for path, function in samplers.items():
                self._add_sampler(path, function)
            for reach in beside:
                self._widen(reach)

    @property
    def varying(self) -> list[Key]:
        return [key for key in self.keys if len(key.values) > 1]

    def config(self, values: Values) -> dict[str, Any]:
        """The config with those values, and with its highest for any other key."""
        given = {key.path: key.actual(values.get(key.name, key.high)) for key in self.keys}
        for path, function in self._derived.items():
            given[path] = _call(function, _Spec(self._with(given)))
        return self._with(given)

    def _with(self, given: dict[Keys, Any]) -> dict[str, Any]:
        config: dict[str, Any] = _filled(self._space, lambda path, _: given.get(path))
        for path in self._added & given.keys():
            config = _set(config, path, given[path])
        return config

    def _add_sampler(self, path: Keys, function: Any) -> None:
        key = _sampled(path, function, _Spec(self.config({})))
        if len(key.values) == 1:
            self._derived[path] = function
        else:
            self.keys.append(key)

    def _widen(self, reach: Reach) -> None:
        path, domain, is_unbounded = reach
        is_sampler = ray_tune.stays_on_driver(domain)
        key = _sampled(path, domain.func, _Spec()) if is_sampler else _key(path, domain)
        known = next((known for known in self.keys if known.path == path), None)
        with contextlib.suppress(LookupError, TypeError):
            known = known or Key.among(
                path, [functools.reduce(operator.getitem, path, self.config({}))]
            )
        key = _united(known, key) if known else key
        self.keys = [other for other in self.keys if other.path != path]
        self.keys.append(
            dataclasses.replace(key, is_unbounded=is_unbounded and key.kind != "other")
        )
        self._derived.pop(path, None)
        self._added.add(path)


def _sampled(path: Keys, function: Any, spec: _Spec) -> Key:
    try:
        draws = [_call(function, spec)]
        if _is_plain(draws[0]):
            draws += (_call(function, spec) for _ in range(_DRAWS))
    except Exception as error:
        raise _unbounded(path, f"it raised {describe_error(error)}") from error
    options = list({repr(draw): draw for draw in draws}.values())
    if len(options) == 1:
        return Key.among(path, options)
    if all(type(draw) is float or isinstance(draw, np.floating) for draw in draws):
        if not all(draw > 0 and draw.is_integer() for draw in draws):
            return Key(path, "real", (min(draws), max(draws)), tuple(draws))
        options = list(map(int, options))  # as from Hyperopt's `quniform`
    if not spec.was_read and len(options) <= _MOST_DRAWN_OPTIONS:
        return Key.among(path, options)
    whole = Key.among(path, options)
    if whole.kind == "whole" and not spec.was_read and _has_a_bound(draws):
        return Key(path, "whole", (whole.low, whole.high), tuple(map(int, draws)))
    raise _unbounded(path, "it is random, and reads other keys or has many values")


def _has_a_bound(draws: list[Any]) -> bool:
    """Whether the largest draw is likely to be near a bound, as it is not in a long tail."""
    ordered = sorted(draws)
    return bool(ordered[-1] <= ordered[-len(ordered) // 50] * 1.15)


def _united(first: Key, second: Key) -> Key:
    """A key that has the values of both."""
    options = [key.actual(value) for key in (first, second) for value in key.values]
    if "other" in (first.kind, second.kind):
        return Key.among(first.path, list({repr(option): option for option in options}.values()))
    both = Key.among(first.path, options)
    if not (draws := (*first.draws, *second.draws)):
        return both
    return dataclasses.replace(both, values=(both.low, both.high), draws=draws)


def _set(section: Any, path: Keys, value: Any) -> Any:
    """A copy of a config with `value` at `path`."""
    if not path:
        return value
    return {**section, path[0]: _set(section.get(path[0], {}), path[1:], value)}


def _filled(space: dict[str, Any], fill: Callable[[Keys, Any], Any]) -> Any:
    """A config that has what `fill` gives for each thing that Tune is to choose."""

    def replace(keys: Keys, value: Any) -> Any:
        if is_domain(value) or _is_grid(value):
            return fill(keys, value)
        return LOOK_INSIDE if has_search(value) else value

    return replaced(space, replace)


def _key(path: Keys, domain: Any) -> Key:
    if _is_grid(domain) or ray_tune.is_choice(domain):
        options = list(domain["grid_search"] if _is_grid(domain) else domain.categories)
        if not options or has_search(options):
            raise _unbounded(path, "it has no options, or one that is itself a search")
        return Key.among(path, options)
    draws = [domain.sample() for _ in range(_DRAWS)]
    is_whole = isinstance(draws[0], numbers.Integral)
    ends = [min(draws), max(draws)]
    if math.isfinite(domain.lower) and math.isfinite(domain.upper):  # `randn` has no bounds
        is_exclusive = is_whole and not hasattr(domain.get_sampler(), "q")
        ends = [domain.lower, domain.upper - is_exclusive]
    cast = int if is_whole else float
    kind: Any = "whole" if is_whole and ends[0] > 0 else "real"
    return Key(path, kind, tuple(dict.fromkeys(map(cast, ends))), tuple(map(cast, draws)))


def _is_grid(value: object) -> bool:
    return isinstance(value, dict) and "grid_search" in value


def _is_plain(value: object) -> bool:
    return isinstance(value, numbers.Number | str | tuple | list | type(None))


def _call(function: Any, spec: _Spec) -> Any:
    return function(spec) if inspect.signature(function).parameters else function()


class _Spec(dict[str, Any]):
    """What a `sample_from` gets. Tune lets it write `spec.config.width` or `config["width"]`."""

    was_read = False

    def __getitem__(self, name: str) -> Any:
        self.was_read = True
        value = self if name == "config" and name not in self else super().__getitem__(name)
        return _Spec(value) if type(value) is dict else value

    __getattr__ = __getitem__


def _unbounded(path: Keys, reason: str) -> ClosureProbeError:
    return ClosureProbeError(
        f"The values of {'/'.join(map(str, path))} cannot be bounded, because {reason}. For the "
        "plan, put a tune.choice or tune.randint in place of any sample_from or nested search."
    )


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """Draw the same each time, and leave the program's own random numbers as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
