"""Read one longer run, to learn whether a trial needs more after the report at which runs end.

It may unfreeze layers in its fifth epoch, average its weights near the end, or test the model
after its last. The longer run is at a small size, where such a change need not raise the peak. So
any line counts that makes its first tensor. Other changes count by what they become at real sizes.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from closure_probe.predict.growth import Fit, Point
from closure_probe.predict.trial_runs import TrialRun, live_at
from closure_probe.step.analysis.allocations import Allocation

_CLEARLY_LARGER, _SLIGHT, _NEGLIGIBLE = 1.25, 0.01, 0.05

Shares = dict[Hashable, float]
"""For each maker, the share of a real config's peak that one byte of a sample run may become."""


class Change(NamedTuple):
    """The last change that the longer run has seen."""

    line: tuple[str, int]
    reports: float | None
    """How many reports a run needs to cover it. None if the changes seem to go on."""


def shares_at(points: Iterable[Point], fit: Fit) -> Shares:
    shares, small = Shares(), _by_maker(fit.run.allocations)
    for real in map(fit.at, points):
        for maker, size in _by_maker(real.allocations).items():
            shares[maker] = max(shares.get(maker, 0), size / (small[maker] * real.peak or 1))
    return shares


def last_change(sample: TrialRun, shares: Shares) -> Change | None:
    if not sample.usual_end_ns:
        return None
    run = sample.with_repeats()
    tensors = [allocation for allocation in run.allocations if math.prod(allocation.shape) > 1]
    shares = collections.defaultdict(lambda: 1 / run.peak, shares)
    found = _last_kept(tensors, sample, shares), _last_new(tensors, sample, shares)
    latest = max(filter(None, found), key=lambda tensor: tensor.born, default=None)
    if latest is None:
        return None
    if sample.has_returned:
        return Change(latest.place.line, math.inf)
    reports = bisect.bisect(sample.report_times, latest.event.time_ns)
    is_over = reports < len(sample.report_times) / 2
    return Change(latest.place.line, reports + 2 if is_over else None)


def _last_new(tensors: list[Allocation], sample: TrialRun, shares: Shares) -> Allocation | None:
    """The last tensor after the usual end that is its maker's first, or its largest by far."""
    largest, latest = collections.Counter[Hashable](), None
    for tensor in tensors:
        before = largest[tensor.maker]
        is_slight = (tensor.size - before) * shares[tensor.maker] <= _SLIGHT
        if tensor.event.time_ns < sample.usual_end_ns:
            largest[tensor.maker] = max(before, tensor.size)
        elif not before or (tensor.size > before * _CLEARLY_LARGER and not is_slight):
            largest[tensor.maker], latest = tensor.size, tensor
    return latest


def _last_kept(tensors: list[Allocation], sample: TrialRun, shares: Shares) -> Allocation | None:
    """The last tensor of the maker that keeps most from report to report, if much is kept."""
    kept = list(live_at(tensors, _fullest(tensors, sample.report_times)))
    gains = _by_maker(kept)
    gains.subtract(_by_maker(live_at(tensors, sample.usual_end_ns)))
    if sum(gain * shares[maker] for maker, gain in gains.items()) <= _NEGLIGIBLE:
        return None
    return max(reversed(kept), key=lambda tensor: gains[tensor.maker] * shares[tensor.maker])


def _fullest(tensors: list[Allocation], times: list[int]) -> int:
    """The first of those times at which most is live. Tune's last report follows the return."""
    changes = [0] * (len(times) + 1)
    for tensor in tensors:
        changes[bisect.bisect_left(times, tensor.event.time_ns)] += tensor.size
        if tensor.end:
            changes[bisect.bisect_left(times, tensor.end.time_ns)] -= tensor.size
    levels = list(itertools.accumulate(changes[:-1]))
    return times[levels.index(max(levels))]


def _by_maker(tensors: Iterable[Allocation]) -> collections.Counter[Hashable]:
    sizes = collections.Counter[Hashable]()
    for tensor in tensors:
        sizes[tensor.maker] += tensor.size
    return sizes
