"""Fit a trainable's memory over a search space.

Whole numbers that scale tensors are the *axes* of a fit, as in `predict_memory`. Any other key that
matters changes which tensors there are, so each combination of their values is a *variant* with a
fit of its own. The largest variant comes first, and is checked with larger runs. The others borrow
its curves, which takes two runs, or else are fitted at its sizes.

Those runs are short, so that there is an answer soon. One run then looks further into the trial. If
it finds a change there, all is done again with runs that are long enough to have it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, cast

from closure_probe.predict import sample_sizes, unreached_code
from closure_probe.predict.exploration import Explored, Explorer, is_refusal
from closure_probe.predict.growth import Fit, Point, Run, Surface
from closure_probe.predict.look_ahead import Change, Shares, last_change, shares_at
from closure_probe.predict.plan import Fitted, Key, Values
from closure_probe.predict.screening import Screened, screen
from closure_probe.predict.trial_runs import Extent, TrialRun, live_at
from closure_probe.predict.unreached_code import SourceLine
from closure_probe.report import trace_text
from closure_probe.sizes import format_size
from closure_probe.step import packing
from closure_probe.step.analysis.allocations import total
from closure_probe.step.analysis.snapshot import PeakSnapshot
from closure_probe.step.analysis.tensors import line_of
from closure_probe.step.findings import diagnose

Variant = tuple[Any, ...]
"""A value for each key that matters and is no axis."""

_RUNS_OF_AN_AXIS, _RUNS_OF_A_VARIANT = 6, 2
_NEGLIGIBLE = 0.05


class Runner:
    """Makes the sample runs, and ends each as early as an earlier one has shown to be safe."""

    def __init__(self, run: Callable[[Values, Extent, str], TrialRun]) -> None:
        """`run` takes a config's values, how far to go, and the progress so far in words."""
        self._run, self._count, self._expected = run, 0, 0
        self._extent = Extent()
        self._horizons: dict[Variant | None, int | None] = {}
        self._endless: int | None = None
        """The horizon of all runs, once one has shown that the trainable does not end in time."""
        self.doubt: str | None = None
        self.wants_cudnn_search = self.has_ended_at_report = False
        self.lines_run: set[SourceLine] = set()

    def expect(self, more: int) -> None:
        self._expected = self._count + more

    def go_further(self, reports: float) -> None:
        self._extent, self._horizons = Extent(reports), {}

    def aside(self, values: Values, extent: Extent | None = None) -> TrialRun:
        """A run that has no bearing on later ones."""
        extent = extent or self._extent._replace(horizon=self._endless)
        self._count += 1
        progress = f"{self._count} of about {max(self._expected, self._count)}"
        run = self._run(values, extent, progress)
        self.lines_run |= run.log.lines_run
        return run

    def __call__(self, values: Values, variant: Variant | None = None) -> TrialRun:
        """Runs of one `variant` differ only in their sizes, and so share a horizon."""
        horizon = self._endless or self._horizons.get(variant)
        run = self.aside(values, self._extent._replace(horizon=horizon))
        if self._count == 1:
            return run  # its imports may have used up its time
        self.doubt = self.doubt or run.unseen
        self.wants_cudnn_search |= run.wants_cudnn_search
        self.has_ended_at_report |= bool(run.usual_end_ns)
        if run.is_endless and not self._endless:
            self._endless = run.horizon
        elif variant is not None and variant not in self._horizons and not self._endless:
            self._horizons[variant] = run.horizon
            if not self._horizons[variant]:
                return run
        else:
            return run
        return self(values, variant)  # runs that are compared have to end alike


def fit_search(keys: Sequence[Key], run_at: Runner) -> Iterator[Fitted]:
    """Yield a plan's data each time that it has grown. Only the last has nothing `unfinished`."""
    fitted, small_configs, shares = yield from _fit_variants(keys, run_at)
    doubt, ended_at = "", list[SourceLine]()
    if run_at.has_ended_at_report:
        yield dataclasses.replace(fitted, unfinished="no run went past the trial's second report")
        change, ended_at = _look_ahead(small_configs, shares, run_at)
        if change:
            doubt = f"the need changes later in the trial, at {_where(change.line)}"
        if change and change.reports:
            yield dataclasses.replace(fitted, unfinished=f"{doubt}, and that was not planned")
            run_at.go_further(change.reports)
            (fitted, *_), doubt = (yield from _fit_variants(keys, run_at)), ""
    if not doubt and (missed := unreached_code.missed(run_at.lines_run, ended_at)):
        doubt = f"no run reached {_where(missed[0])}, which a whole trial may"
    yield dataclasses.replace(fitted, doubt=fitted.doubt or doubt, unfinished="")


def _look_ahead(
    configs: list[Values], shares: Shares, run_at: Runner
) -> tuple[Change | None, list[SourceLine]]:
    """The first change that longer runs of those configs show, and the lines where they ended."""
    ended_at = []
    for values in configs:
        longer = run_at.aside(values, Extent(looks_ahead=True))
        ended_at += longer.ended_at
        if change := last_change(longer, shares):
            break
    return change, ended_at


def _where(line: SourceLine) -> str:
    return trace_text.where(line_of(line, 0))


def _fit_variants(
    keys: Sequence[Key], run_at: Runner
) -> Generator[Fitted, None, tuple[Fitted, list[Values], Shares]]:
    """Yield the fits as they come, the largest first. Return all, and how to look ahead in it."""
    run_at.expect(
        2 + sum(_RUNS_OF_AN_AXIS if key.kind == "whole" else len(key.values) - 1 for key in keys)
    )
    found = screen(keys, run_at)
    variants = list(itertools.product(*found.largest_first.values()))
    target: Point = tuple(key.high for key in found.axes) or (1,)
    lopsided = [tuple(k.high if k is key else k.low for k in found.axes) for key in found.axes]
    run_at.expect(_RUNS_OF_AN_AXIS * len(found.axes) + _RUNS_OF_A_VARIANT * len(variants))
    fitter, most = _Fitter(found, target, run_at), -1
    surfaces, doubts, host_bytes = dict[Variant, Surface](), list(_doubts_on_keys(found)), []
    for variant in variants:
        fit, sample, doubt = fitter.fit(variant)
        scaled = fit.with_shapes_at(target)
        surfaces[variant] = fit.surface()
        doubts += filter(
            None, [run_at.doubt, doubt, *_doubts_on_loops(sample, scaled, fit, target)]
        )
        host_bytes.append(sample.host_bytes(scaled))
        if scaled.peak > most:
            most, largest = scaled.peak, fitter.config(variant, fit.corner)
            shares = shares_at({target, *lopsided}, fit)
            snapshot = PeakSnapshot.at_peak_of(sample.log, scaled.allocations)
            findings = (*sample.log.models.findings.values(), *diagnose(snapshot))
        fitted = Fitted(
            tuple(key.name for key in found.axes),
            {key.name: tuple(values) for key, values in found.knots.items()},
            {key.name: same for key, same in found.aliases.items()},
            dict(surfaces),
            findings,
            doubts[0] if doubts else "",
            sample.device,
            packing.card_bytes_of(sample.device),
            min(host_bytes),
            run_at.wants_cudnn_search,
            unfinished="some configs were not planned, and count as the largest",
        )
        if len(surfaces) < len(variants):
            yield fitted
    return fitted, [largest | setting for setting in found.idle_settings()], shares


class _Fitter:
    def __init__(self, found: Screened, target: Point, run_at: Runner) -> None:
        self._found, self._target, self._run_at = found, target, run_at
        self._names = [key.name for key in found.axes]
        self._explored: list[Explored] = []
        """Those of the variants that have curves of their own."""

    def fit(self, variant: Variant) -> tuple[Fit, TrialRun, str | None]:
        """A variant's fit, its run at the fit's corner, and any doubt."""
        target = self._target
        explorer = Explorer(
            lambda point: self._run_at(self.config(variant, point), variant), target, backs_off=True
        )
        explored = None
        if not self._names:
            explored = explorer.at_chosen([target])._replace(doubt=None)  # it ran as it is
        elif self._explored:
            first = self._explored[0]
            try:
                if fit := self._borrowed(explorer):
                    return fit, cast(TrialRun, explorer.samples[fit.corner]), None
                explored = explorer.at_chosen(first.axes)._replace(
                    doubt=None, is_confirmed=first.is_confirmed
                )
            except Exception as error:
                if not is_refusal(error):
                    raise
        explored = explored or explorer.by_itself(lambda point: str(self._values(point)))
        self._explored.append(explored)
        doubt = explored.doubt_at(target, explored.fit.at(target))
        return explored.fit, cast(TrialRun, explorer.samples[explored.fit.corner]), doubt

    def config(self, variant: Variant, point: Point) -> Values:
        knots = {key.name: value for key, value in zip(self._found.knots, variant, strict=True)}
        return self._found.base | knots | self._values(point)

    def _values(self, point: Point) -> Values:
        return dict(zip(self._names, point, strict=False))

    def _borrowed(self, explorer: Explorer) -> Fit | None:
        """A fit with an earlier variant's curves, if that predicts a smaller run as well."""
        for lender in reversed(self._explored):
            fit = lender.fit.lent_to(explorer.run(lender.fit.corner))
            inner = sample_sizes.skewed_point(lender.axes)
            real = explorer.run(inner)
            corner, found, expected = (
                total(run.allocations) for run in (fit.run, fit.at(inner), real)
            )
            slack = abs(corner - expected) / 100 + real.rounding / 4
            if abs(found - expected) <= slack and fit.explains(inner, real):
                return fit
        return None


def _doubts_on_keys(found: Screened) -> Iterator[str]:
    for key in (*found.axes, *found.knots):
        if key.is_unbounded:
            yield f"the scheduler can multiply {key.name} beyond {key.spelled(key.high)}, unbounded"
        if key in found.guessed:
            yield f"{key.name} changes the need, and only the two ends of its range were run"


def _doubts_on_loops(sample: TrialRun, scaled: Run, fit: Fit, target: Point) -> Iterator[str]:
    """What ending loops early may have hidden. `scaled` is `sample` at the largest sizes."""
    for loop in sample.loaders.loops:
        if loop.may_miss_largest:
            yield "a loader's batches vary in size, and the largest may not have been run"
        # At a larger batch size there are fewer batches.
        sizes = zip(fit.corner, target, strict=True)
        factor = next((small / large for small, large in sizes if small == loop.batch_size), 1)
        count = (loop.length or math.inf) * factor
        if count < 1 - _NEGLIGIBLE and sample.has_trained_in(loop):
            yield "the largest batch size exceeds the dataset, so the need may be overstated"
        gain = sample.kept_for_each_batch(loop, scaled) if loop.is_shortened else 0
        if gain and gain * (count - len(loop.sizes)) > scaled.peak * _NEGLIGIBLE:
            real = f"{round(count):,}" if loop.length else "its"
            yield f"a shortened loop keeps {format_size(gain)} for each of {real} batches"
    levels = [total(live_at(scaled.allocations, time_ns)) for time_ns in sample.report_times[-2:]]
    gain = levels[-1] - levels[0] if levels and not sample.has_returned else 0
    if gain > scaled.peak * _NEGLIGIBLE:
        yield f"from one report to the next it keeps another {format_size(gain)}"
