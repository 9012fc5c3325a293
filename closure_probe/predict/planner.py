"""Fit a trainable's memory over a search space.

Whole numbers that scale tensors are the *axes* of a fit, as in `predict_memory`. Any other key that
matters changes which tensors there are, so each combination of their values is a *variant* with a
fit of its own. The first variant is checked with larger runs, and the others use its sizes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.exploration import Explored, Explorer, is_refusal
from closure_probe.predict.growth import Point
from closure_probe.predict.plan import Fitted, Key, Values
from closure_probe.predict.sample_runs import SampleRun
from closure_probe.step import packing
from closure_probe.step.analysis.snapshot import PeakSnapshot
from closure_probe.step.findings import diagnose
from closure_probe.tree import Finding
from closure_probe.usage import Role

MOST_VARIANTS = 24


def fit_search(keys: Sequence[Key], run_at: RunAt) -> Fitted:
    found = screen(keys, run_at)
    if (count := math.prod(map(len, found.knots.values()))) > MOST_VARIANTS:
        raise ClosureProbeError(
            f"{', '.join(key.name for key in found.knots)} change the model in {count} "
            f"combinations, and at most {MOST_VARIANTS} are run. Plan with some of them fixed."
        )
    target: Point = tuple(key.high for key in found.axes) or (1,)
    doubts: list[str | None] = [*_doubts_on_keys(found)]
    surfaces, most = {}, -1
    findings: tuple[Finding, ...] = ()
    for variant, explorer, explored in _variants(found, target, run_at):
        surfaces[variant] = explored.fit.surface()
        scaled, sample = explored.fit.with_shapes_at(target), explorer.samples[explored.fit.corner]
        doubts.append(explored.doubt_at(target, scaled))
        if scaled.peak > most:
            most, snapshot = scaled.peak, PeakSnapshot.at_peak_of(sample.log, scaled.allocations)
            findings = (*sample.log.models.findings.values(), *diagnose(snapshot))
    return Fitted(
        tuple(key.name for key in found.axes),
        {key.name: tuple(values) for key, values in found.knots.items()},
        {key.name: same for key, same in found.aliases.items()},
        surfaces,
        findings,
        next(filter(None, doubts), ""),
        sample.device,
        packing.card_bytes_of(sample.device),
    )


def _variants(
    found: Screened, target: Point, run_at: RunAt
) -> Iterator[tuple[tuple[Any, ...], Explorer, Explored]]:
    names, first = [key.name for key in found.axes], None
    # The last values come first, since more layers and a heavier optimizer show the most.
    for variant in itertools.product(*map(reversed, found.knots.values())):
        fixed = found.base | {key.name: v for key, v in zip(found.knots, variant, strict=True)}
        explorer = Explorer(
            lambda point, fixed=fixed: run_at(fixed | dict(zip(names, point, strict=False))),  # type: ignore[misc]
            target,
            backs_off=True,
        )
        if not names:
            explored = explorer.at_chosen([target])._replace(doubt=None)  # it ran as it is
        elif first is None:
            first = explored = explorer.by_itself(lambda at: str(dict(zip(names, at, strict=True))))
        else:
            explored = explorer.at_chosen(first.axes)
            explored = explored._replace(doubt=None, is_confirmed=first.is_confirmed)
        yield variant, explorer, explored


def _doubts_on_keys(found: Screened) -> Iterator[str]:
    for key in found.knots:
        if key.kind == "real" and key.draws:
            yield f"{key.name} changes the need, and only the two ends of its range were run"


# Find which keys change a trainable's memory, and how, by changing one at a time.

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
        weights = sum(allocation.known_role == Role.WEIGHTS for allocation in run.allocations)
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
