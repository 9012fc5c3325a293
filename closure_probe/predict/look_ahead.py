"""Read one longer run, to learn whether a trial needs more after the report at which runs end.

It may unfreeze layers in its fifth epoch, average its weights near the end, or test the model
after its last. The longer run is at a small size, where such a change need not raise the peak. So
each maker of tensors is watched alone. A change is a maker's first tensor, or a rise in the most
that the makers hold, once that would be a twentieth of the peak at real sizes.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from closure_probe.predict.growth import Fit, Point, Run
from closure_probe.predict.trial_runs import TrialRun
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.tensors import by_maker

_NEGLIGIBLE = 0.05

Shares = dict[Hashable, float]
"""For each maker, the share of a real config's peak that one byte of a sample run may become."""


class Change(NamedTuple):
    """The last change that the longer run has seen."""

    line: tuple[str, int]
    reports: float | None
    """How many reports a run needs to cover it. None if the changes seem to go on."""


def shares_at(points: Iterable[Point], fit: Fit) -> Shares:
    shares, small = Shares(), _bytes_by_maker(fit.run)
    for real in map(fit.at, points):
        for maker, size in _bytes_by_maker(real).items():
            shares[maker] = max(shares.get(maker, 0), size / (small[maker] * real.peak or 1))
    return shares


def last_change(sample: TrialRun, shares: Shares) -> Change | None:
    if not sample.usual_end_ns:
        return None
    latest = _last_rise(sample.with_repeats(), sample.usual_end_ns, shares)
    if latest is None:
        return None
    if sample.has_returned:
        return Change(latest.place.line, math.inf)
    reports = bisect.bisect(sample.report_times, latest.event.time_ns)
    is_over = reports < len(sample.report_times) / 2
    return Change(latest.place.line, reports + 2 if is_over else None)


def _last_rise(run: Run, usual_end_ns: int, shares: Shares) -> Allocation | None:
    """The last tensor after the usual end that is its maker's first, or that completes a rise."""
    live, most = collections.Counter[Hashable](), collections.Counter[Hashable]()
    rise, latest = 0.0, None
    for sign, tensor in run.ends():
        if math.prod(tensor.shape) <= 1:
            continue
        before = most[maker := tensor.maker]
        live[maker] += sign * tensor.size
        most[maker] = max(before, live[maker])
        if tensor.event.time_ns >= usual_end_ns and most[maker] > before:
            rise += (most[maker] - before) * shares.get(maker, 1 / run.peak)
            if not before or rise > _NEGLIGIBLE:
                rise, latest = 0, tensor
    return latest


def _bytes_by_maker(run: Run) -> dict[Hashable, int]:
    return {group[0].maker: total(group) for group in by_maker(run.allocations)}
