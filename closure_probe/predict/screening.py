"""Find which keys of a search change a trainable's memory, and how.

Each key is first changed alone, in a small config. One that has no effect there is *idle*. It may
still matter beside another key's value, as a momentum does only for SGD. So each such value is run
again with all idle keys changed at once, and if that makes a difference they are tried one by one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.exploration import is_refusal
from closure_probe.predict.plan import Key, Values
from closure_probe.predict.trial_runs import TrialRun
from closure_probe.usage import Role

_FEW = 8
"""A whole number that stays this small has no room below it for five sample sizes."""
_MOST_OPTIONS_RUN = 3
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


class _Signature(NamedTuple):
    weight_count: int
    total_bytes: int
    peak_bytes: int

    @property
    def need(self) -> tuple[int, int]:
        return self.peak_bytes, self.total_bytes


def screen(keys: Sequence[Key], run_at: Callable[[Values], TrialRun]) -> Screened:
    """Start from tiny values, or from larger ones if the model refuses those."""
    errors: list[Exception] = []
    bases = ({key.name: _first_value(key, start) for key in keys} for start in _STARTS)
    for base in {repr(values): values for values in bases}.values():
        try:
            return _Screener(base, run_at).screen(keys)
        except Exception as error:
            if not is_refusal(error):
                raise
            errors.append(error)
    raise ClosureProbeError(
        f"The trainable fails even at the search's smallest values: {describe_error(errors[-1])}"
    ) from errors[-1]


def _first_value(key: Key, most: int) -> Any:
    if key.kind == "real" and key.draws:
        return (key.low + key.high) / 2  # an end, such as a dropout of 0, can be a special case
    return min(key.low, most) if key.kind == "whole" else key.low


class _Screener:
    def __init__(self, base: Values, run_at: Callable[[Values], TrialRun]) -> None:
        self._found, self._run_at = Screened(base), run_at
        self._signatures: dict[tuple[Any, ...], _Signature] = {}

    def screen(self, keys: Sequence[Key]) -> Screened:
        found = self._found
        self._run_at(found.base)  # later runs are without what this one sets up for good
        idle = [key for key in keys if not self._enter(key, {})]
        pending = [None, *found.knots]
        for knot in pending:
            for value in self._tried_values(knot):
                with _unless_refused():
                    woken = list(self._woken(idle, {knot.name: value} if knot else {}))
                    idle = [key for key in idle if key not in woken]
                    pending += (key for key in woken if key in found.knots)
                    if woken and knot:
                        self._keep_apart(knot)
        # The first axis is run at the smallest values, which a batch is the likeliest to accept.
        found.axes.sort(key=lambda key: "batch" not in key.name.lower())
        return found

    def _signature(self, changes: Values) -> _Signature:
        values = self._found.base | changes
        if (config := tuple(values.values())) not in self._signatures:
            sample = self._run_at(values)
            run = sample.on(sample.device)
            weights = sum(allocation.known_role == Role.WEIGHTS for allocation in run.allocations)
            self._signatures[config] = _Signature(weights, run.most_live.total(), run.peak)
        return self._signatures[config]

    def _changes(self, key: Key) -> Sequence[Any]:
        """The values that a key is changed to, to see whether it matters."""
        if key.kind == "other":
            return key.values[1:]
        return [min(2 * self._found.base[key.name], key.high) if key.kind == "whole" else key.high]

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
        with _unless_refused():
            other = self._signature(beside | {key.name: self._changes(key)[0]})
        may_scale = other is not None and key.kind == "whole" and key.high > _FEW
        other = other or self._signature(beside | {key.name: key.high})
        if may_scale and other.weight_count == usual.weight_count and other > usual:
            found.axes.append(key)
        elif other != usual:  # such as the number of layers
            is_few = not key.draws and (len(key.values) <= _MOST_OPTIONS_RUN or other < usual)
            found.knots[key] = list(key.values) if is_few else [key.low, key.high]
            found.largest_first[key] = found.knots[key][:: -1 if other.need > usual.need else 1]
        return other != usual

    def _tried_values(self, knot: Key | None) -> Sequence[Any]:
        """The values of a knot beside which idle keys are tried. Without a knot there is one."""
        if knot is None:
            return [None]
        values = knot.values if knot.kind == "other" else [knot.low, knot.high]
        return [value for value in values if value != self._found.base[knot.name]]

    def _woken(self, idle: Sequence[Key], beside: Values) -> Iterator[Key]:
        """The idle keys that matter beside those values, or beside a change of another idle key."""
        for turn in range(max((len(self._changes(key)) for key in idle), default=0)):
            changed = {key.name: self._changes(key)[: turn + 1][-1] for key in idle}
            if self._signature(beside | changed) != self._signature(beside):
                for key in idle:
                    others = {name: v for name, v in changed.items() if name != key.name}
                    if self._enter(key, beside | others):
                        yield key
                return

    def _keep_apart(self, knot: Key) -> None:
        """Fit each value of a knot that decides which other keys matter.

        Its options may no longer need the same, and its need is no straight line.
        """
        found, values = self._found, list(knot.values)
        if knot.draws and knot.kind == "whole" and knot.high - knot.low < _FEW:
            values = list(range(knot.low, knot.high + 1))
        found.aliases.pop(knot, None)
        found.largest_first[knot] += (v for v in values if v not in found.knots[knot])
        found.knots[knot] = values


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Skip the rest of the block if the trainable does not take a config."""
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise
