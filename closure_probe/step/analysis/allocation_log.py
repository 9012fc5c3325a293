"""The allocation log: what is live on each device, and what was live around its peak.

Order is kept as a *position*, which is the number of events that a device has had so far. An
allocation is live from the position at which it was `born` until that at which it `died`.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import time
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe.capture.objects.referrers import Holder
from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.paths import Path
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.analysis.graphs import KeptGraph
from closure_probe.step.analysis.still_needed import StillNeeded
from closure_probe.step.recording.modules import ModelFacts
from closure_probe.step.recording.places import Event
from closure_probe.usage import Role, Usage

_NEAR_EVENTS = 8000

Handed = Mapping[int, Sequence[int]]
"""By address, the times at which a tensor was an argument of a whole model."""


class DeviceLog:
    """One device's allocations. Its `level` is the bytes in use, above the start of the trace.

    Freeing a tensor from before the trace lowers a GPU's level, so there the lines can add up to
    more than the peak. On the CPU it does not, and torch may warn of a "block of unknown size".
    """

    def __init__(self, first: MemoryRecord, keeps_history: bool) -> None:
        # Only a GPU's allocator counts memory from before the trace.
        self.baseline = None if first.device == "cpu" else first.total - first.size
        self.live: dict[int | None, Allocation] = {}
        self.level = self.peak = self.peak_ns = 0
        self.position = self.peak_position = 0
        """How many events there have been, now and at the peak."""
        self.unseen = self.most_unseen = 0
        """How far a GPU's own total is above what was reported to us, now and at most."""
        self.searched_bytes = 0
        """How much was left over from earlier passes when its holders were last searched for."""
        self.timeline = Timeline()
        self.reach = math.inf if keeps_history else _NEAR_EVENTS
        """Freed allocations are kept if they lived within so many events of the peak, or of now."""
        self._ended: list[Allocation] = []

    @property
    def allocations(self) -> list[Allocation]:
        return sorted([*self._ended, *self.live.values()], key=lambda allocation: allocation.born)

    def enter(self, events: Iterable[Event], handed: Handed) -> None:
        """Add a run of allocations and frees to the log."""
        ended, points = [], []
        for event in events:
            self.position += 1
            record, expected = event.record, self.level + event.record.size
            if freed := self.live.pop(record.address, None):
                freed.died, freed.end = self.position, event
                self.level -= freed.size
                ended.append(freed)
            if record.size > 0:
                self.live[record.address] = Allocation(event, record.size, self.position)
                self.level += record.size
            if self.baseline is not None:
                self.level = record.total - self.baseline
                self.unseen += self.level - expected
                self.most_unseen = max(self.most_unseen, self.unseen)
            if self.level > self.peak:
                self.peak, self.peak_position = self.level, self.position
                self.peak_ns = event.time_ns
            points.append(Moment(self.position, event.time_ns, self.level))
        if handed:
            _mark_inputs([*ended, *filter(None, map(self.live.get, handed))], handed)
        self.timeline.extend(points, ended)
        self._ended += ended

    def forget(self, kept: Iterable[int]) -> None:
        """Drop the freed allocations that are far from the peak, now, and each `kept` position."""
        near, reach = {self.peak_position, self.position, *kept}, self.reach
        if len(self._ended) > reach:
            spans = [(position - reach, position + reach) for position in near]
            self._ended = [
                allocation
                for allocation in self._ended
                if any(allocation.born < last and first < allocation.died for first, last in spans)
            ]


def _mark_inputs(allocations: Iterable[Allocation], handed: Handed) -> None:
    """Mark as "inputs" what was made outside any model and graph, and then passed to a model."""
    for allocation in allocations:
        times, place = handed.get(allocation.event.record.address or 0), allocation.place
        if times and not (allocation.known_role or place.module or place.makes_graph):
            later = times[bisect.bisect(times, allocation.event.time_ns) :][:1]
            if later and (allocation.end is None or later[0] < allocation.end.time_ns):
                allocation.known_role = Role.INPUTS


class FailedAllocation(NamedTuple):
    """A failed allocation, and each device's position when it failed."""

    event: Event
    positions: dict[str, int]


class Stock(NamedTuple):
    """The tensors that one holder has on one device."""

    device: str
    holder: Holder
    size: int


class AllocationLog:
    """All that one trace has recorded. With `keeps_history`, no freed allocation is forgotten."""

    def __init__(self, *, keeps_history: bool = False) -> None:
        self.start_ns = self.end_ns = time.perf_counter_ns()
        self.devices: dict[str, DeviceLog] = {}
        self.failure: FailedAllocation | None = None
        self.explanation: Usage | None = None
        """The summary that went into an out-of-memory error, if one did."""
        self.gaps: set[str] = set()
        self.has_unreported = False
        self.models = ModelFacts()
        self.kept_graphs: dict[tuple[str, int], KeptGraph] = {}
        """The autograd graphs that variables keep, by the line that made the tensors held."""
        self.awaited: set[Path] = set()
        """The variables that kept graphs on purpose, for one backward pass through them all."""
        self.owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The modules and optimizers that ran."""
        self.keepers: dict[Hashable, Holder] = {}
        """By `maker`, what a census has found to hold the leftovers of earlier passes."""
        self.graph_keepers: dict[Hashable, Holder] = {}
        """The same for leftovers that only a graph holds: what holds that graph."""
        self.stocks: list[Stock] = []
        """The tensors that were not seen being made, as of the latest census of those."""
        self.still_needed: dict[str, StillNeeded] = {}
        self.backward_passes = self.optimizer_steps = self.scaler_steps = 0
        self._keeps_history = keeps_history

    def enter(self, events: Sequence[Event], handed: Handed, end_ns: int) -> None:
        self.end_ns = end_ns
        if not events:
            self._enter_run([], handed)
        for failed, run in itertools.groupby(events, lambda e: e.record.address is None):
            if failed:
                self._enter_failure(list(run)[-1])
            else:
                self._enter_run(run, handed)
        failed_at = self.failure.positions if self.failure else {}
        for device, device_log in self.devices.items():
            device_log.forget([failed_at[device]] if device in failed_at else [])

    def _enter_run(self, events: Iterable[Event], handed: Handed) -> None:
        by_device = collections.defaultdict(list)
        for event in events:
            by_device[event.record.device].append(event)
        for device in by_device.keys() - self.devices.keys():
            self.devices[device] = DeviceLog(by_device[device][0].record, self._keeps_history)
        for device, device_log in self.devices.items():
            device_log.enter(by_device[device], handed)

    def _enter_failure(self, event: Event) -> None:
        self.failure = FailedAllocation(
            event, {n: device_log.position for n, device_log in self.devices.items()}
        )
        for device_log in self.devices.values():
            for allocation in device_log.live.values():
                # It outlives the failed backward pass, and would be taken for a gradient.
                if event.is_backward and allocation.event.is_backward:
                    allocation.known_role = allocation.known_role or Role.TEMPORARIES


# A device's memory in use over time, split by role, in a bounded number of points.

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
        self._ended: dict[Role, dict[int, int]] = {role: {} for role in Role}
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
            role.value: tuple(
                itertools.accumulate(by_time.get(point.position, 0) for point in self.points)
            )
            for role, by_time in changes.items()
            if by_time
        }

    def _add(self, allocations: Iterable[Allocation], changes: dict[Role, dict[int, int]]) -> None:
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
