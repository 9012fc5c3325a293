"""Find which keys change a trainable's memory, and how, by changing one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.step.prediction.exploration import is_refusal
from closure_probe.step.prediction.sample_runs import SampleRun
from closure_probe.step.prediction.search.keys import Key, Values

RunAt = Callable[[Values], SampleRun]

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


class _Signature(NamedTuple):
    weight_count: int
    total_bytes: int
    peak_bytes: int


def screen(keys: Sequence[Key], run_at: RunAt) -> Screened:
    found = Screened(_smallest_that_runs(keys, run_at))

    def signature(changes: Values) -> _Signature:
        sample = run_at(found.base | changes)
        run = sample.on(sample.device)
        weights = sum(allocation.known_role == "weights" for allocation in run.allocations)
        return _Signature(weights, run.most_live.total(), run.peak)

    usual = signature({})  # this second run is without what the first has set up for good
    for key in keys:
        if key.kind == "other":
            seen = [usual, *(signature({key.name: value}) for value in key.values[1:])]
            if len(set(seen)) > 1:
                found.aliases[key] = dict(enumerate(map(seen.index, seen)))
                found.knots[key] = sorted(set(found.aliases[key].values()))
            continue
        may_scale = key.kind == "whole" and key.high > _FEW
        start = found.base[key.name]
        try:
            other = signature(
                {key.name: min(2 * start, key.high) if key.kind == "whole" else key.high}
            )
        except Exception as error:
            if not is_refusal(error):
                raise
            may_scale, other = False, signature({key.name: key.high})
        if may_scale and other.weight_count == usual.weight_count and other > usual:
            found.axes.append(key)
        elif other != usual:  # such as the number of layers
            is_few = not key.draws and (len(key.values) <= _MOST_OPTIONS_RUN or other < usual)
            found.knots[key] = list(key.values) if is_few else [key.low, key.high]
    # The first axis is run at the smallest values, which a batch is the likeliest to accept.
    found.axes.sort(key=lambda key: "batch" not in key.name.lower())
    return found


def _smallest_that_runs(keys: Sequence[Key], run_at: RunAt) -> Values:
    errors: list[Exception] = []
    for start in _STARTS:
        values = {key.name: _first_value(key, start) for key in keys}
        try:
            run_at(values)
        except Exception as error:
            if not is_refusal(error):
                raise
            errors.append(error)
        else:
            return values
    raise ClosureProbeError(
        f"The trainable fails even at the search's smallest values: {describe_error(errors[-1])}"
    ) from errors[-1]


def _first_value(key: Key, most: int) -> Any:
    if key.kind == "real" and key.draws:
        return (key.low + key.high) / 2  # an end, such as a dropout of 0, can be a special case
    return min(key.low, most) if key.kind == "whole" else key.low
