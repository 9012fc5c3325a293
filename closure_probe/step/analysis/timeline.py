"""A device's memory in use over time, split by role, in a bounded number of points."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from closure_probe.step.analysis.allocations import Allocation
from closure_probe.usage import ROLES

_MOST_POINTS = 1200


class Moment(NamedTuple):
    position: int
    time_ns: int
    level: int


class Timeline:
    """The bytes in use at each point, in all and by role.

    An allocation's role is known only once it is freed. So it is added to its role then, for all
    the points at which it was live.
    """

    def __init__(self) -> None:
        self.points: list[Moment] = []
        self._ended: dict[str, dict[int, int]] = {role: {} for role in ROLES}
        """For each role, the change in bytes at each point's position, from freed allocations."""

    def extend(self, points: Iterable[Moment], ended: Iterable[Allocation]) -> None:
        self.points += points
        if len(self.points) > _MOST_POINTS:
            self._thin()
        self._add(ended, self._ended)

    def by_role(self, live: Iterable[Allocation]) -> dict[str, tuple[int, ...]]:
        """The level of each role that has any, at each point."""
        changes = {role: dict(by_time) for role, by_time in self._ended.items()}
        self._add(live, changes)
        return {
            role: tuple(
                itertools.accumulate(by_time.get(point.position, 0) for point in self.points)
            )
            for role, by_time in changes.items()
            if by_time
        }

    def _add(self, allocations: Iterable[Allocation], changes: dict[str, dict[int, int]]) -> None:
        positions = [point.position for point in self.points]
        for allocation in allocations:
            first = bisect.bisect_left(positions, allocation.born)
            after = bisect.bisect_left(positions, allocation.died, first)
            if first < after:
                own = changes[allocation.role]
                own[positions[first]] = own.get(positions[first], 0) + allocation.size
                if after < len(positions):
                    own[positions[after]] = own.get(positions[after], 0) - allocation.size

    def _thin(self) -> None:
        """Keep the lowest and the highest point of each stretch of time, and the very last."""
        start, last = self.points[0].time_ns, self.points[-1]
        span = last.time_ns - start + 1
        stretches = itertools.groupby(
            self.points, lambda point: (point.time_ns - start) * _MOST_POINTS // 3 // span
        )
        by_level = (sorted(points, key=lambda point: point.level) for _, points in stretches)
        self.points = sorted({last, *(p for points in by_level for p in (points[0], points[-1]))})
        positions = [point.position for point in self.points]
        for role, changes in self._ended.items():
            moved: dict[int, int] = {}
            for position, change in changes.items():
                kept = positions[bisect.bisect_left(positions, position)]
                moved[kept] = moved.get(kept, 0) + change
            self._ended[role] = moved
