"""Convert the profiler's timestamps to those of `time.perf_counter_ns`."""

from __future__ import annotations

import bisect
import statistics
from collections.abc import Sequence


class Clock:
    """Converts a profiler time, using the offset between the two clocks that was read near it.

    Both clocks are read `READINGS` times in a row, ours first. An interruption can only make the
    profiler's reading late, so the smallest offset of each group is the true one.
    """

    READINGS = 4

    def __init__(self, ours: Sequence[int], theirs: Sequence[int]) -> None:
        offsets = [their - our for their, our in zip(theirs, ours, strict=True)]
        starts = range(0, len(offsets), self.READINGS)
        best = [min(offsets[start : start + self.READINGS]) for start in starts]
        self._offsets = [
            statistics.median_low(best[max(n - 2, 0) : n + 3]) for n in range(len(best))
        ]
        self._times = theirs[:: self.READINGS]

    def __call__(self, time_ns: int) -> int:
        return time_ns - self._offsets[max(bisect.bisect(self._times, time_ns) - 1, 0)]
