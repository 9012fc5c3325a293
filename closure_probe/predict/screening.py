"""Find which keys of a search change a trainable's memory, and how.

Each key is first changed alone, a little, in a small config. One that has no effect there is
*idle*. It may still matter at its real values, as in `depth == 50`, or beside another key's value,
as a momentum does only for SGD. So all idle keys are changed at once, in several turns and beside
each such value. If that makes a difference, they are tried one by one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.plan import Key, Values
from closure_probe.predict.trial_runs import TrialRun
from closure_probe.step.out_of_memory import is_out_of_memory
from closure_probe.usage import Role

_FEW = 8
"""A whole number that stays this small has no room below it for five sample sizes."""
_MOST_OPTIONS_RUN = 3
_STRAIGHT = 0.01
_STARTS = (8, 16, 64, 2**62)


@dataclass
class Screened:
    base: Values
    """A small config that runs."""
    axes: list[Key] = field(default_factory=list)
    """The whole numbers that scale tensors, and so can be fitted."""
    knots: dict[Key, list[Any]] = field(default_factory=dict)
    """The other keys that matter, each with the values that need a fit of their own."""
    aliases: dict[Key, dict[Any, Any]] = field(default_factory=dict)
    """For each option that is no number, the first option that needs the same."""
    largest_first: dict[Key, list[Any]] = field(default_factory=dict)
    """The values of each of `knots`, by falling need."""
    idle: list[Key] = field(default_factory=list)
    irregular: set[Key] = field(default_factory=set)
    """The knots whose need is known to be no straight line."""

    @property
    def guessed(self) -> list[Key]:
        """The ranges of which only the ends are run, though the need may be anything between."""
        ranges = (key for key in self.knots if key.draws and key in self.irregular)
        return [key for key in ranges if key.kind == "real" or key.high - key.low >= _FEW]

    def idle_settings(self) -> list[Values]:
        """A few sets of real values for the idle keys, with each number at its highest."""
        count = max((len(key.values) for key in self.idle if key.kind == "other"), default=1)
        return [
            {key.name: min(n, key.high) if key.kind == "other" else key.high for key in self.idle}
            for n in range(min(count, _MOST_OPTIONS_RUN))
        ]


class Runs(Protocol):
    def __call__(self, values: Values) -> TrialRun: ...

    def aside(self, values: Values) -> TrialRun:
        """A run that may not end in time, and is then no reason to doubt the others."""


class _Signature(NamedTuple):
    weight_count: int
    total_bytes: int
    peak_bytes: int

    @classmethod
    def of(cls, sample: TrialRun) -> _Signature:
        run = sample.on(sample.device)
        weights = sum(allocation.known_role == Role.WEIGHTS for allocation in run.allocations)
        return cls(weights, run.most_live.total(), run.peak)

    @property
    def need(self) -> tuple[int, int]:
        return self.peak_bytes, self.total_bytes


def screen(keys: Sequence[Key], run_at: Runs) -> Screened:
    """Start from tiny values, or from larger ones if the model refuses those."""
    errors: list[Exception] = []
    bases = ({key.name: _first_value(key, start) for key in keys} for start in _STARTS)
    for base in {repr(values): values for values in bases}.values():
        with _unless_refused(errors):
            return _Screener(base, run_at).screen(keys)
    error = errors[-1]
    hint = ". Does param_space lack that key?" if isinstance(error, KeyError) else ""
    raise ClosureProbeError(
        f"The trainable fails even at the search's smallest values: {describe_error(error)}{hint}"
    ) from error


def _first_value(key: Key, most: int) -> Any:
    if key.kind == "real" and key.draws:
        return (key.low + key.high) / 2  # an end, such as a dropout of 0, can be a special case
    return min(key.low, most) if key.kind == "whole" else key.low


class _Screener:
    def __init__(self, base: Values, run_at: Runs) -> None:
        self._found, self._run_at = Screened(base), run_at
        self._signatures: dict[tuple[Any, ...], _Signature] = {}

    def screen(self, keys: Sequence[Key]) -> Screened:
        found = self._found
        self._run_at(found.base)  # later runs are without what this one sets up for good
        found.idle = [key for key in keys if not self._enter(key, {})]
        self._wake({})
        tried: set[Key] = set()
        while knot := next((key for key in found.knots if key not in tried), None):
            tried.add(knot)
            for value in knot.values if knot.kind == "other" else (knot.low, knot.high):
                if value != found.base[knot.name] and self._wake({knot.name: value}):
                    self._keep_apart(knot)
        # The first axis is run at the smallest values, which a batch is the likeliest to accept.
        found.axes.sort(key=lambda key: "batch" not in key.name.lower())
        return found

    def _signature(self, changes: Values) -> _Signature:
        values = self._found.base | changes
        if (config := tuple(values.values())) not in self._signatures:
            self._signatures[config] = _Signature.of(self._run_at(values))
        return self._signatures[config]

    def _matters(self, changes: Values, beside: Values) -> bool:
        """Whether the changes alter the need.

        A run with many epochs may be cut, and then needs less only because it lacks its end.
        """
        sample = self._run_at.aside(self._found.base | beside | changes)
        usual, other = self._signature(beside), _Signature.of(sample)
        return other.need > usual.need if sample.is_endless else other != usual

    def _changes(self, key: Key) -> list[Any]:
        """The values that a key is changed to. A small step comes first, since it is safe."""
        if key.kind == "other":
            return list(key.values[1:])
        start = self._found.base[key.name]
        first = min(2 * start, key.high) if key.kind == "whole" else key.high
        real = [key.high] if key.draws else key.values[-_MOST_OPTIONS_RUN:]
        return [value for value in dict.fromkeys([first, *real]) if value != start]

    def _enter(self, key: Key, beside: Values) -> bool:
        """Make a key an axis or a knot if it matters `beside` those values. Say whether it does."""
        found, usual = self._found, self._signature(beside)
        if key.kind == "other":
            seen = [self._signature(beside | {key.name: value}) for value in key.values]
            if len(set(seen)) > 1:
                found.aliases[key] = dict(enumerate(map(seen.index, seen)))
                found.knots[key] = sorted(set(found.aliases[key].values()))
                found.largest_first[key] = sorted(
                    found.knots[key], key=lambda option: seen[option].need, reverse=True
                )
            return key in found.knots
        other = None
        with _unless_refused([]):
            other = self._signature(beside | {key.name: self._changes(key)[0]})
        may_scale = other is not None and key.kind == "whole" and key.high > _FEW
        other = other or self._signature(beside | {key.name: key.high})
        if may_scale and other.weight_count == usual.weight_count and other > usual:
            found.axes.append(key)
        elif other != usual:  # such as the number of layers
            found.knots[key] = [key.low, key.high]
            found.largest_first[key] = found.knots[key][:: -1 if other.need > usual.need else 1]
            if not self._is_straight(key, beside):
                self._keep_apart(key)
        return other != usual

    def _is_straight(self, key: Key, beside: Values) -> bool:
        """Whether a key's middle value lies on the line between its ends, and so needs no fit."""
        if key.kind == "real" and key.draws:
            return False
        between = range(key.low + 1, key.high) if key.draws else key.values[1:-1]
        if not between:
            return True
        middle = between[len(between) // 2]
        with _unless_refused([]):
            low, found, high = (
                self._signature(beside | {key.name: value}).total_bytes
                for value in (key.low, middle, key.high)
            )
            expected = low + (high - low) * (middle - key.low) / (key.high - key.low)
            return bool(abs(found - expected) <= abs(high - low) * _STRAIGHT)
        return False

    def _wake(self, beside: Values) -> bool:
        """Enter the idle keys that matter beside those values. Say whether there were any."""
        idle = self._found.idle
        count = len(idle)
        for turn in range(max((len(self._changes(key)) for key in idle), default=0)):
            changes = {key.name: self._changes(key)[: turn + 1][-1] for key in idle}
            with _unless_refused([]):
                if not (changes and self._matters(changes, beside)):
                    continue
                before = list(idle)
                for key in before:
                    self._wake_one(key, changes[key.name], beside)
                if idle == before:  # they matter only together
                    for key in before:
                        others = {name: v for name, v in changes.items() if name != key.name}
                        self._wake_one(key, changes[key.name], beside | others)
        return len(idle) < count

    def _wake_one(self, key: Key, value: Any, beside: Values) -> None:
        found = self._found
        if not self._enter(key, beside):
            if not self._matters({key.name: value}, beside):
                return
            # Small values say nothing of its real ones, so those are run.
            found.knots[key], found.largest_first[key] = [], []
            self._keep_apart(key)
        found.idle.remove(key)

    def _keep_apart(self, knot: Key) -> None:
        """Fit each value of a knot whose need is no straight line, and whose options may differ."""
        found, values = self._found, list(knot.values)
        if knot.draws and knot.kind == "whole" and knot.high - knot.low < _FEW:
            values = list(range(knot.low, knot.high + 1))
        found.irregular.add(knot)
        found.aliases.pop(knot, None)
        found.largest_first[knot] += (v for v in reversed(values) if v not in found.knots[knot])
        found.knots[knot] = values


@contextlib.contextmanager
def _unless_refused(errors: list[Exception]) -> Iterator[None]:
    """Skip the rest of the block if the trainable does not take a config, and note its error.

    Any error may mean that, since `{18: small, 50: large}[depth]` gets a depth that it lacks.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, ClosureProbeError) or is_out_of_memory(error):
            raise
        errors.append(error)
