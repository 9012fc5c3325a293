"""Choose and make the sample runs for one prediction, and check their fit near the target.

Small runs can all fall on one side of a change, as when a batch is smaller than its micro-batches.
So their fit chooses one further run for each axis, as large as is safe. If the fit misses that run,
it is made anew from sizes around that run.
"""

from __future__ import annotations

import bisect
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict import sample_sizes
from closure_probe.predict.growth import Fit, Point, Run
from closure_probe.predict.sample_runs import SampleRun
from closure_probe.predict.sample_sizes import FEWEST_RUNS, Axes
from closure_probe.sizes import format_size
from closure_probe.step import out_of_memory
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.snapshot import most_of

SAFE_BYTES = 2**28
"""A further run may need this much, or an eighth of the target's need if that is more."""

_TOLERANCE, _STRIDE = 0.02, 4
_REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError, ZeroDivisionError)


class Explored(NamedTuple):
    fit: Fit
    runs: dict[Point, Run]
    """Those that `fit` is made from."""
    measured: dict[Point, Run]
    """All that were made."""
    doubt: str | None
    is_confirmed: bool
    """Whether a larger run has agreed with the fit."""

    def doubt_at(self, target: Point, scaled: Run) -> str | None:
        """The first reason not to rely on `scaled`, which is the fit's run at `target`."""
        reasons = reasons_to_doubt(
            self.fit, self.runs, target, scaled, is_confirmed=self.is_confirmed
        )
        return self.doubt or next(reasons, None)

    @property
    def axes(self) -> Axes:
        return [list(arm) for arm in self.fit.arms]


class Explorer:
    def __init__(
        self, run_at: Callable[[Point], SampleRun], target: Point, *, backs_off: bool = False
    ) -> None:
        """With `backs_off`, a further run that runs out of memory is tried again, smaller."""
        self._run_at, self._target, self._backs_off = run_at, target, backs_off
        self._most_bytes = math.inf
        self.samples: dict[Point, SampleRun] = {}

    def at_chosen(self, axes: Axes) -> Explored:
        """Run only the sizes that the user has chosen."""
        runs = self._runs(axes)
        return self._explored(runs, _unconfirmed(Fit(runs)))

    def by_itself(self, spell: Callable[[Point], object]) -> Explored:
        """Run small sizes, and then check near the target. `spell` gives a size as users do."""
        axes, refitted, is_confirmed = list(self._accepted(spell)), list[int](), False
        runs, others = self._runs(axes), [values[-1] for values in axes]
        for axis in [n for n, values in enumerate(axes) if len(values) > 1]:
            reached = axes[axis][-1]
            while values := self._next_values(runs, others, axis, reached):
                fit, before, reached = Fit(runs), reached, values[-1]
                point = (*others[:axis], reached, *others[axis + 1 :])
                try:
                    if is_confirmed := not (miss := _miss(fit.at(point), self.run(point))):
                        continue
                    # Large values on two axes at once would not be safe.
                    if refitted not in ([], [axis]) or depends_on_data(fit):
                        return self._explored(runs, f"at size {spell(point)} {miss}")
                    runs = self._runs([*axes[:axis], values, *axes[axis + 1 :]])
                    axes[axis], others[axis] = values, values[0]
                    refitted.append(axis)
                except Exception as error:
                    if self._backs_off and out_of_memory.is_out_of_memory(error):
                        self._most_bytes, reached = fit.at(point).peak / 4, before
                        continue
                    cause = describe_error(error).partition("\n")[0]
                    return self._explored(runs, f"a run near size {spell(point)} raised {cause}")
        return self._explored(
            runs, "" if is_confirmed else _unconfirmed(Fit(runs)), is_confirmed=is_confirmed
        )

    def _next_values(
        self, runs: dict[Point, Run], others: list[int], axis: int, reached: int
    ) -> list[int]:
        """Sample values that end at the next size to check, or none if `reached` is far enough.

        A fit that is not exact could be far too low, so it is followed only a little way at a time.
        """
        fit = Fit(runs)
        most = self._farthest(fit, others, axis)
        if not all(fit.explains(point, run) for point, run in runs.items()):
            most = min(most, _STRIDE * reached)
        values = sample_sizes.run_up_to(most)
        return values if values and values[-1] > reached else []

    def _accepted(self, spell: Callable[[Point], object]) -> Axes:
        """The smallest sample values that the model takes."""
        default, refused = sample_sizes.default_axes(self._target), dict[Point, Exception]()

        def takes(points: list[Point]) -> bool:
            if not refused.keys().isdisjoint(points):
                return False
            for point in points:
                try:
                    self._sample(point)
                except Exception as error:
                    if not is_refusal(error):
                        raise
                    refused[point] = error
                    return False
            return True

        candidates = [default, *sample_sizes.roomier(default, self._target)]
        if len(self._target) == 1 and takes(smallest := sample_sizes.points(default)[:1]):
            run = self.run(*smallest)
            afforded = sample_sizes.affordable(
                self._target, run.first_peak, is_rounded=run.is_rounded
            )
            candidates.insert(0, afforded)
        for axes in candidates:
            if takes(sample_sizes.points(axes)):
                return axes
        raise _all_refused({spell(point): error for point, error in refused.items()})

    def _farthest(self, fit: Fit, others: list[int], axis: int) -> int:
        """The largest safe value on one axis, while the other axes stay small."""
        allowed = min(max(SAFE_BYTES, fit.at(self._target).peak // 8), self._most_bytes)

        def at(value: int) -> Point:
            return (*others[:axis], value, *others[axis + 1 :])

        values = range(1, self._target[axis] + (at(self._target[axis]) != self._target))
        return bisect.bisect(values, allowed, key=lambda v: fit.at(at(v), fastest=True).peak)

    def _sample(self, point: Point) -> SampleRun:
        if point not in self.samples:
            is_first, sample = not self.samples, self._run_at(point)
            # On a GPU the first run also makes the libraries' workspaces, which stay.
            is_cold = is_first and sample.device != "cpu"
            self.samples[point] = self._run_at(point) if is_cold else sample
        return self.samples[point]

    def run(self, point: Point) -> Run:
        return self._sample(point).on(self.samples[max(self.samples)].device)

    def _runs(self, axes: Axes) -> dict[Point, Run]:
        samples = {point: self._sample(point) for point in sample_sizes.points(axes)}
        return {point: self.run(point) for point in samples}

    def _explored(
        self, runs: dict[Point, Run], doubt: str | None, *, is_confirmed: bool = False
    ) -> Explored:
        measured = {point: self.run(point) for point in sorted(self.samples)}
        return Explored(Fit(runs), runs, measured, doubt, is_confirmed)


def is_refusal(error: Exception) -> bool:
    """Whether `error` may only mean that the model does not take that size."""
    return isinstance(error, _REFUSALS) and not out_of_memory.is_out_of_memory(error)


def _miss(predicted: Run, real: Run) -> str | None:
    """How a prediction differs from a real run, or None if they agree."""
    slack = real.rounding + real.peak * _TOLERANCE * (2 if real.is_rounded else 1)
    for ours, theirs in ((predicted.peak, real.peak), (predicted.first_peak, real.first_peak)):
        if abs(ours - theirs) > slack:
            return f"the smaller runs give {format_size(ours)}, and it took {format_size(theirs)}"
    return None


def _unconfirmed(fit: Fit) -> str | None:
    if depends_on_data(fit):
        return "its shapes depend on its data, and no larger run confirmed them"
    return None


def _all_refused(errors: dict[object, Exception]) -> ClosureProbeError:
    first = next(iter(errors.values()))
    error = ClosureProbeError(
        f"The step failed at each size that was tried: {', '.join(map(str, errors))}. If it takes "
        f"only some sizes, list five of them in sizes=. The first error was {describe_error(first)}"
    )
    error.__cause__ = first
    return error


# The reasons not to rely on a prediction.

_DOUBT_TOLERANCE = 0.05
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
    if most > scaled.peak * (1 + _DOUBT_TOLERANCE) and not is_confirmed:
        yield (
            "the sizes that were run are so small that the allocator's rounding could hide growth "
            f"up to {format_size(most)}"
        )
    # Steps can hide growth altogether, so take them to grow as fast as the size does.
    uneven = most_of(fit.uneven) * max(map(operator.truediv, target, fit.corner))
    if uneven > scaled.peak * _DOUBT_TOLERANCE and not is_confirmed:
        yield "a loop in it splits the small sizes unevenly, and no larger run confirmed the fit"
    for arm, size in zip(fit.arms, target, strict=True):
        if len(arm) >= FEWEST_RUNS:
            yield from _of_one_axis({(value,): run for value, run in arm.items()}, size)
    for point, run in runs.items():
        if sum(a != b for a, b in zip(point, fit.corner, strict=True)) > 1:
            yield from _of_axes_together(fit, point, run)
    if (kept := _kept_by_second_step(scaled)) > scaled.peak * _DOUBT_TOLERANCE:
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
            if abs(ours - theirs) > abs(theirs) * _DOUBT_TOLERANCE:
                yield (
                    f"the smaller runs give {format_size(ours)} for size {at:,}, and with the "
                    f"largest it is {format_size(theirs)}"
                )


def _of_axes_together(fit: Fit, point: Point, real: Run) -> Iterator[str]:
    """Check that a run that is smaller on several axes shrank by the product of their effects."""
    corner, found, expected = (run.most_live.total() for run in (fit.run, fit.at(point), real))
    if abs(found - expected) > abs(corner - expected) * _DOUBT_TOLERANCE + real.rounding:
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
