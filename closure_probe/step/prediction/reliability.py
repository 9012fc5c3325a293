"""The reasons not to rely on a prediction."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping

from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.snapshot import most_of
from closure_probe.step.prediction.growth import Fit, Point, Run
from closure_probe.step.prediction.sample_sizes import FEWEST_RUNS

_TOLERANCE = 0.05
_DATA_DEPENDENT = re.compile(r"aten::_?(nonzero|unique|masked_select|bincount)")


def reasons_to_doubt(
    fit: Fit, runs: Mapping[Point, Run], target: Point, scaled: Run, *, is_confirmed: bool
) -> Iterator[str]:
    """Yield each reason why the prediction may be wrong. `scaled` is `fit`'s run at `target`."""
    for arm, size in zip(fit.arms, target, strict=True):
        if list(arm) != [size] and len(arm) < FEWEST_RUNS:
            yield f"checking the fit takes {FEWEST_RUNS} sizes, and {len(arm)} were run"
    if not fit.run.first_peak:
        yield "torch allocated nothing in this thread"
    most = fit.at(target, fastest=True).peak if scaled.is_rounded else scaled.peak
    if most > scaled.peak * (1 + _TOLERANCE) and not is_confirmed:
        yield (
            "the sizes that were run are so small that the allocator's rounding could hide growth "
            f"up to {format_size(most)}"
        )
    # Steps can hide growth altogether, so take them to grow as fast as the size does.
    uneven = most_of(fit.uneven) * max(map(operator.truediv, target, fit.corner))
    if uneven > scaled.peak * _TOLERANCE and not is_confirmed:
        yield "a loop in it splits the small sizes unevenly, and no larger run confirmed the fit"
    for arm, size in zip(fit.arms, target, strict=True):
        if len(arm) >= FEWEST_RUNS:
            yield from _of_one_axis({(value,): run for value, run in arm.items()}, size)
    for point, run in runs.items():
        if sum(a != b for a, b in zip(point, fit.corner, strict=True)) > 1:
            yield from _of_axes_together(fit, point, run)
    if (kept := _kept_by_second_step(scaled)) > scaled.peak * _TOLERANCE:
        yield f"the second step keeps another {format_size(kept)}, and so may every later one"


def depends_on_data(fit: Fit) -> bool:
    """Whether the step has an operator whose result's shape comes from the values in a tensor."""
    names = {name for allocation in fit.run.allocations for name in allocation.operators}
    return any(map(_DATA_DEPENDENT.match, names))


def _of_one_axis(runs: Mapping[Point, Run], size: int) -> Iterator[str]:
    """Check that a fit without the largest run predicts that run, and agrees about `size`."""
    last = max(runs)
    whole, earlier = Fit(runs), Fit({size: run for size, run in runs.items() if size != last})
    # On a GPU a run's peak includes the allocator's rounding, which is no growth.
    at_last = whole.at(last) if runs[last].is_rounded else runs[last]
    for (at,), expected in ((last, at_last), ((size,), whole.at((size,)))):
        found = earlier.at((at,))
        for ours, theirs in ((found.first_peak, expected.first_peak), (found.peak, expected.peak)):
            if abs(ours - theirs) > abs(theirs) * _TOLERANCE:
                yield (
                    f"the smaller runs give {format_size(ours)} for size {at:,}, and with the "
                    f"largest it is {format_size(theirs)}"
                )


def _of_axes_together(fit: Fit, point: Point, real: Run) -> Iterator[str]:
    """Check that a run that is smaller on several axes shrank by the product of their effects."""
    corner, found, expected = (run.most_live.total() for run in (fit.run, fit.at(point), real))
    if abs(found - expected) > abs(corner - expected) * _TOLERANCE + real.rounding:
        yield f"the axes do not simply multiply, as the run at {point} shows"


def _kept_by_second_step(run: Run) -> int:
    after_first = total(
        allocation
        for allocation in run.allocations
        if allocation.born <= run.stepped < allocation.died
    )
    return (
        total(allocation for allocation in run.allocations if allocation.end is None) - after_first
    )
