"""Move heavy values out of a `param_space`, and put them back into the results.

Tune copies a trial's config into each result and each of its files. So under `repair` it gets a
label in place of each value that is heavy, or that needs repairing. To Tune that is one more opaque
object, which its searchers and schedulers pass on as they would have passed the value.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

from closure_probe import paths
from closure_probe.advice.param_space import HEAVY_BYTES
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.cluster.envelope import envelope
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker import labels
from closure_probe.compat import ray_core, ray_tune
from closure_probe.compat.classes import is_a
from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.submission import failures
from closure_probe.submission.decision import Offload, Pack
from closure_probe.submission.route import Route
from closure_probe.submission.session import SESSION
from closure_probe.submission.values import decide_on_value
from closure_probe.tree import Wording

_ROUTE = Route("config value", Wording("This is one value in its param_space.", ""))
_PLAIN = (int, float, bool, type(None))
_SECTIONS = (dict, list, tuple)
_MOST_KEYS = 256  # a longer dict is data, and no section of a config


class MovedValues:
    """The values that were moved out of one run's config. An instance is true if there are any."""

    def __init__(self, until_done: contextlib.ExitStack) -> None:
        self._until_done = until_done
        self._values: dict[str, Any] = {}
        self._tickets: dict[str, bytes] = {}
        self._labels: dict[int, Any] = {}
        self._make_label = labels.label_class()
        self._swap = labels.swapper()

    def __bool__(self) -> bool:
        return bool(self._values)

    def applies_to(self, trainable: Any) -> bool:
        terms = SESSION.terms_for(trainable)
        settings = terms.settings if terms and not ray_core.is_client() else None
        return bool(settings and settings.repair and settings.on_oversize == "offload")

    def out_of(self, config: dict[Any, Any], trainable: Any) -> dict[Any, Any]:
        """A copy of `config` with labels in it, or `config` itself if nothing moves."""
        light: dict[Any, Any] = self._section(config, paths.PARAM_SPACE, trainable)
        return light if self else config

    def configured(self, real: type) -> type:
        """The subclass of a trainable class that gets the values back."""
        is_fixed, _ = ray_tune.fixed_resources(real)
        return labels.configured_class(real, self._tickets, asks_for_resources=not is_fixed)

    def put_back(self, trials: Iterable[Any]) -> None:
        """Replace the labels in finished trials with their values, for the user to read."""
        for trial in trials:
            trial.config = self._with_values(trial.config)
            if "config" in (result := trial.last_result):
                result["config"] = self._with_values(result["config"])

    def _with_values(self, config: Any) -> Any:
        return self._swap(config, lambda each: self._values.get(labels.path_of(each), each))

    def _lighten(self, value: Any, path: Path, trainable: Any) -> Any:
        if type(value) in _PLAIN or (type(value) is str and len(value) < HEAVY_BYTES):
            return value
        if _is_domain(value):
            return self._domain(value, path, trainable)
        if _has_search(value) or _is_section(value):
            return self._section(value, path, trainable)
        if id(value) not in self._labels:
            self._labels[id(value)] = self._move(value, path, trainable)
        return self._labels[id(value)]

    def _section(self, section: Any, path: Path, trainable: Any) -> Any:
        if not isinstance(section, dict):
            return type(section)(self._each(section, path, trainable))
        light = section.copy()
        for key, value in section.items():
            below = path / paths.item(key)
            is_grid = key == "grid_search" and type(value) in (list, tuple)
            light[key] = (self._each if is_grid else self._lighten)(value, below, trainable)
        return light

    def _each(self, values: Iterable[Any], path: Path, trainable: Any) -> list[Any]:
        return [self._lighten(v, path / paths.item(n), trainable) for n, v in enumerate(values)]

    def _domain(self, domain: Any, path: Path, trainable: Any) -> Any:
        light = copy.copy(domain)
        if ray_tune.is_choice(domain):
            light.categories = self._each(
                domain.categories, path / paths.attribute("categories"), trainable
            )
        elif ray_tune.stays_on_driver(domain):
            light.func = lambda *spec: domain.func(*map(self._with_values, spec))
        return light

    def _move(self, value: Any, path: Path, trainable: Any) -> Any:
        """The label for `value`, or `value` itself if it is to stay."""
        decision, carried = decide_on_value(path, value, _ROUTE, trainable, moves_from=HEAVY_BYTES)
        if not isinstance(decision, Pack):
            return value
        try:
            self._tickets[str(path)] = self._ticket(carried, decision)
        except Exception as error:
            failures.pass_unmoved(error, decision.report, _ROUTE)
            return value
        self._values[str(path)] = value
        size = format_size(decision.report.total_bytes)
        return self._make_label(str(path), f"{type(value).__name__}, {size}")

    def _ticket(self, carried: Any, decision: Pack) -> bytes:
        if not isinstance(decision, Offload):
            return envelope(carried, decision)
        ray_tune.auto_init()
        payload = self._until_done.enter_context(contextlib.closing(Payload(decision)))
        payload.put(carried, pins_refs=False)
        payload.announce()
        return payload.ticket(copy_on_write=decision.settings.copy_on_write)


def _is_domain(value: object) -> bool:
    return is_a(value, "ray.tune.search.sample.Domain")


def _has_search(value: Any) -> bool:
    """Whether a container has something inside that Tune is to choose."""
    if not isinstance(value, dict) and type(value) not in _SECTIONS:
        return _is_domain(value)
    if isinstance(value, dict) and "grid_search" in value:
        return True
    items = value.values() if isinstance(value, dict) else value
    return not set(map(type, items)) <= {*_PLAIN, str} and any(map(_has_search, items))


def _is_section(value: Any) -> bool:
    """Whether to move only the heavy values in a dict, because the rest of it is light."""
    if type(value) is not dict or len(value) > _MOST_KEYS:
        return False
    sizes = (pickled_size(each) or 0 for each in value.values() if type(each) not in _PLAIN)
    return sum(size for size in sizes if size < HEAVY_BYTES) < HEAVY_BYTES
