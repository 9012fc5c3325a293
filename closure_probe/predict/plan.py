"""`Plan`, which `plan_search` returns: the need of any config, and what follows from it."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import numbers
import random
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError
from closure_probe.predict.growth import Surface
from closure_probe.report import html, trace_text
from closure_probe.report.text import advice_lines
from closure_probe.sizes import Size, format_size, parse_size
from closure_probe.step import packing
from closure_probe.tree import Finding
from closure_probe.usage import Usage

# One key of a search space, with the values that it can take.

Values = dict[str, Any]
"""A number for each key, by its name. For an option that is no number, that is its position."""


@dataclass(frozen=True, eq=False)
class Key:
    path: tuple[Any, ...]
    kind: Literal["whole", "real", "other"]
    values: tuple[Any, ...]
    """All of them, or for a range its two ends. Numbers are in rising order."""
    draws: tuple[Any, ...] = ()
    """For a range, a sample of it as Tune would draw it."""
    options: tuple[Any, ...] = ()
    """For the kind "other", what each position stands for."""
    is_unbounded: bool = False
    """Whether a scheduler can take it beyond `values`."""

    @classmethod
    def among(cls, path: tuple[Any, ...], options: list[Any]) -> Key:
        if all(map(_is_number, options)):
            is_whole = all(isinstance(n, numbers.Integral) and n > 0 for n in options)  # type: ignore[operator]
            values = sorted({*map(int, options)} if is_whole else {*options})
            return cls(path, "whole" if is_whole else "real", tuple(values))
        return cls(path, "other", tuple(range(len(options))), options=tuple(options))

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def low(self) -> Any:
        return self.values[0]

    @property
    def high(self) -> Any:
        return self.values[-1]

    def actual(self, value: Any) -> Any:
        """What the trainable gets for `value`."""
        return self.options[value] if self.kind == "other" else value

    def spelled(self, value: Any) -> str:
        actual = self.actual(value)
        if _is_number(actual):
            return f"{actual:,}" if self.kind == "whole" else f"{actual:g}"
        is_plain = actual is None or type(actual) in (str, bool, tuple, list)
        return str(actual if is_plain else getattr(actual, "__name__", f"option {value}"))

    def value_in(self, config: Mapping[str, Any]) -> Any:
        """This key's value in a config, which may be nested, or flat with names such as "a/b"."""
        found: Any = config
        try:
            for step in [self.name] if self.name in config else self.path:
                found = found[step]
        except (LookupError, TypeError):
            raise KeyError(f"The config lacks {self.name}, which changes the need.") from None
        if self.kind != "other":
            if not _is_number(found):
                raise TypeError(f"{self.name} must be a number, not {found!r}.")
            return found
        for position, option in enumerate(self.options):
            if option is found or (option == found) is True:
                return position
        known = ", ".join(map(self.spelled, self.values))
        raise ValueError(f"{self.name} must be one of the options that were run: {known}.")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


# What planning has found out about a search, as plain data that a worker can return.


@dataclass(frozen=True)
class Fitted:
    axes: tuple[str, ...]
    knots: Mapping[str, tuple[Any, ...]]
    """For each other key that matters, the values that were run."""
    aliases: Mapping[str, Mapping[Any, Any]]
    surfaces: Mapping[tuple[Any, ...], Surface]
    """One for each combination of `knots` that there was time for, the largest first."""
    findings: tuple[Finding, ...]
    """Those for the largest config."""
    doubt: str
    device: str
    card_bytes: int | None
    host_bytes: int = 0
    """The part of each need on the CPU that would stay in the host's memory beside a GPU."""
    wants_cudnn_search: bool = False
    unfinished: str = ""
    """The doubt to add if planning ends here. It is empty once planning is done."""

    def bytes_at(self, values: Values) -> int:
        """The need of one config. Between two values that were run, it lies on a straight line."""
        point = tuple(values[name] for name in self.axes) or (1,)
        mixes = itertools.product(*(self._mix(name, values[name]) for name in self.knots))
        largest = next(iter(self.surfaces.values()))
        return round(
            sum(
                math.prod(share for _, share in mix)
                * self.surfaces.get(tuple(knot for knot, _ in mix), largest).peak_at(point)
                for mix in mixes
            )
        )

    def _mix(self, name: str, value: Any) -> list[tuple[Any, float]]:
        knots, value = self.knots[name], self.aliases.get(name, {}).get(value, value)
        if value in knots:
            return [(value, 1)]
        above = min(max(bisect.bisect(knots, value), 1), len(knots) - 1)
        low, high = knots[above - 1], knots[above]
        share = (value - low) / (high - low)
        return [(low, 1 - share), (high, share)]


# `Plan`, which `plan_search` returns: the need of any config, and what follows from it.

_MOST_CONFIGS, _MOST_CELLS = 500, 8


@dataclass(frozen=True)
class Request:
    """What each trial, or each of Train's workers, asks Ray for."""

    resources: packing.Resources = field(default_factory=lambda: {"cpu": 1})
    is_train: bool = False
    has_workers: bool = False
    """Whether other processes than the trial's own have resources, so that no share applies."""

    @property
    def gpus(self) -> float:
        return float(self.resources.get("gpu", 0))

    @property
    def can_share(self) -> bool:
        """Whether a share of one card describes all that a trial takes of GPUs."""
        return not self.has_workers and self.gpus <= 1


class Plan:
    """Needs count torch's tensors alone, as a `Prediction` does.

    The printed verdict, `trials_per_gpu` and `resources` add what else a process takes of a GPU.
    Where `memory` is optional, it defaults to the size of the GPU that the plan was made on.
    """

    def __init__(self, keys: Sequence[Key], fitted: Fitted, request: Request) -> None:
        self._fitted, self._request = fitted, request
        self._keys = [key for key in keys if key.name in (*fitted.axes, *fitted.knots)]
        self.keys = tuple(key.name for key in self._keys)
        """The keys that change the need. A nested one is written as "model/depth"."""
        self.device, self.doubt, self.reliable = fitted.device, fitted.doubt, not fitted.doubt
        self.findings = fitted.findings
        """The remedies for the largest config."""

    def total_bytes(self, config: Mapping[str, Any]) -> int:
        """The peak of steady training for one config. Only its `keys` are read."""
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict, not {type(config).__name__}.")
        return self._fitted.bytes_at({key.name: key.value_in(config) for key in self._keys})

    def fits(self, config: Mapping[str, Any], memory: Size) -> bool:
        return self.total_bytes(config) <= parse_size(memory)

    @property
    def largest_bytes(self) -> int:
        return self._fitted.bytes_at(self._corners[-1])

    def share_that_fits(self, memory: Size) -> float:
        """The share of the configs that fit. Of ranges, or of over 500, a sample is counted."""
        return bisect.bisect(self._needs, parse_size(memory)) / len(self._needs)

    def trials_per_gpu(self, memory: Size) -> int:
        """How many trials of the largest config share a card, with a reserve for each process."""
        return packing.trials_per_gpu(self._off_host(self.largest_bytes), parse_size(memory))

    def resources(self, memory: Size) -> Callable[[Mapping[str, Any]], packing.Resources]:
        """A function for `tune.with_resources`, which gives each config its share of such a card.

        The trial's other resources stay. A config that cannot fit gets the whole card.
        """
        if not self._request.can_share:
            raise ClosureProbeError(
                "These trials have workers of their own or several GPUs, so no share of one card "
                "describes them."
            )
        return functools.partial(self._resources_for, parse_size(memory))

    def _resources_for(self, card: int, config: Mapping[str, Any]) -> packing.Resources:
        try:
            need = self.total_bytes(config)
        except (KeyError, ValueError):  # a mistake here would end the whole search
            need = self.largest_bytes
        return {**self._request.resources, "gpu": packing.share_of(self._off_host(need), card)}

    def to_text(self, memory: Size | None = None) -> str:
        lines = [textwrap.fill(printable(sentence), 100) for sentence in self._sentences(memory)]
        if advice := advice_lines(self._findings(memory), None):
            lines += "", html.PLAN_REMEDIES, *advice
        return "\n".join(lines)

    def to_html(self, memory: Size | None = None) -> str:
        """One page, which draws the need over the two keys that matter most."""
        drawn = sorted(self._keys, key=self._spread, reverse=True)[:2]
        ticks = [[(key.spelled(value), value) for value in _spaced(key)] for key in drawn]
        needs = {
            tuple(label for label, _ in cell): self._need_with(
                self._corners[-1], {key.name: v for key, (_, v) in zip(drawn, cell, strict=True)}
            )
            for cell in itertools.product(*ticks)
        }
        grid = html.Grid([key.name for key in drawn], needs, self._room(memory))
        return html.plan_page([*self._sentences(memory)], grid, self._findings(memory))

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Plan: up to {format_size(self.largest_bytes)} on {self.device}>"

    def _repr_html_(self) -> str:
        return html.embedded(self.to_html())

    def _sentences(self, memory: Size | None) -> Iterator[str]:
        smallest, largest = self._corners[0], self._corners[-1]
        least, most = (format_size(self._need_with(corner, {})) for corner in (smallest, largest))
        each = "Each worker" if self._request.is_train else "Each trial"
        if self._keys:
            subject = each if self._request.is_train else "This search"
            yield f"{subject} needs from {least} to {most} on {self.device}."
            yield f"The smallest config has {self._spelled(smallest)}."
            yield f"The largest has {self._spelled(largest)}. No other key changes the need."
        else:
            yield f"{each} needs {most} on {self.device}. No key of the search changes that."
        if self._request.gpus and self.device == "cpu":
            yield f"{each} asks for a GPU, and this was planned on the CPU, whose kernels differ."
        if self._fitted.wants_cudnn_search:
            yield "It sets cudnn.benchmark, which was kept off here, and will need more with that."
        if self.doubt:
            yield f"This is not reliable: {self.doubt}."
        if (card := self._card(memory)) is None:
            yield 'To see what fits a card, call .to_text("16GiB").'
            return
        room, counting = self._room(card) or 0, ", with the reserve" if self._uses_gpu else ""
        if everything_fits(self, card):
            yield f"Every config fits in {format_size(card)}{counting}."
        else:
            share = min(self.share_that_fits(room), 0.99)
            yield f"{share:.0%} of the configs fit in {format_size(card)}{counting}."
            if self._need_with(smallest, {}) <= room:
                for key in self._keys:
                    at_most, at_least = (self._limit(key, end, room) for end in (largest, smallest))
                    others = f"at their smallest, {at_most} with them at their largest"
                    ending = f" with the others {others}" if len(self._keys) > 1 else ""
                    yield f"  {key.name}: {at_least}{ending}."
        if self._request.can_share:
            yield packing.advice(self._off_host(self.largest_bytes), card, self._request.resources)

    @property
    def _uses_gpu(self) -> bool:
        return self.device != "cpu" or self._request.gpus > 0

    def _off_host(self, need: int) -> int:
        return max(need - self._fitted.host_bytes, 0)

    def _room(self, memory: Size | None) -> int | None:
        """The largest need that fits in `memory`, which for a GPU is less than all of it."""
        if (card := self._card(memory)) is None or not self._uses_gpu:
            return card
        room = packing.room_in(card)
        return room + self._fitted.host_bytes if room > 0 else 0

    def _limit(self, key: Key, others: Values, card: int) -> str:
        """The values of `key` that fit, while the other keys are as in `others`."""

        def need(value: Any) -> int:
            return self._need_with(others, {key.name: value})

        points = self._turning_points(key)
        if key.kind == "whole" and len(points) == 2 and need(key.low) < need(key.high):
            count = bisect.bisect(values := range(key.low, key.high + 1), card, key=need)
            return (
                "any"
                if count == len(values)
                else f"up to {values[count - 1]:,}"
                if count
                else "none"
            )
        options = sorted({*key.values, *points})
        fitting = [key.spelled(value) for value in options if need(value) <= card]
        return "any" if len(fitting) == len(options) else " or ".join(fitting) or "none"

    def _turning_points(self, key: Key) -> tuple[Any, ...]:
        """A key's options, or its ends and any values between them that have their own fit."""
        if key.kind == "other":
            return key.values
        return self._fitted.knots.get(key.name, (key.low, key.high))

    @functools.cached_property
    def _corners(self) -> list[Values]:
        """The configs in which each key has a value where the need can turn, by rising need."""
        choices = map(self._turning_points, self._keys)
        configs = (
            dict(zip(self.keys, values, strict=True)) for values in itertools.product(*choices)
        )
        return sorted(configs, key=self._fitted.bytes_at)

    @functools.cached_property
    def _needs(self) -> list[int]:
        pools, draw = [key.draws or key.values for key in self._keys], random.Random(0).choice
        configs: Any = itertools.product(*pools)
        if math.prod(map(len, pools)) > _MOST_CONFIGS:
            configs = (map(draw, pools) for _ in range(_MOST_CONFIGS))
        return sorted(self._need_with({}, dict(zip(self.keys, c, strict=True))) for c in configs)

    def _need_with(self, values: Values, changes: Values) -> int:
        return self._fitted.bytes_at(values | changes)

    def _spread(self, key: Key) -> int:
        needs = [self._need_with(self._corners[-1], {key.name: value}) for value in _spaced(key)]
        return max(needs) - min(needs)

    def _spelled(self, values: Values) -> str:
        return ", ".join(f"{key.name} {key.spelled(values[key.name])}" for key in self._keys)

    def _card(self, memory: Size | None) -> int | None:
        return self._fitted.card_bytes if memory is None else parse_size(memory)

    def _findings(self, memory: Size | None) -> list[Finding]:
        needs_no_choice = everything_fits(self, memory)
        shown = (f for f in self.findings if not (f.is_choice and needs_no_choice))
        return trace_text.findings(Usage((), tuple(shown)))


def everything_fits(plan: Plan, memory: Size | None) -> bool:
    """The verdict that a plan prints."""
    room = plan._room(memory)
    return room is not None and plan.largest_bytes <= room


def _spaced(key: Key) -> list[Any]:
    """A few of a key's values, from one end to the other."""
    values = sorted({*key.values, *key.draws})
    count = min(len(values), _MOST_CELLS)
    return [values[n * (len(values) - 1) // max(count - 1, 1)] for n in range(count)]
