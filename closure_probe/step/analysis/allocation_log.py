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
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe.capture.objects.referrers import Holder
from closure_probe.paths import Path
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import Carrier, KeptGraph
from closure_probe.step.analysis.still_needed import StillNeeded
from closure_probe.step.recording.modules import ModelFacts
from closure_probe.step.recording.places import Event, Place, between_windows
from closure_probe.step.recording.windows import Windows
from closure_probe.usage import Role, Usage

_NEAR_EVENTS = 8000

Handed = Mapping[int, Sequence[int]]
"""By address, the times at which a tensor was an argument of a whole model."""


class DeviceLog:
    """One device's allocations. Its `level` is the bytes in use, above the start of the trace.

    Freeing a tensor from before the trace lowers a GPU's level, so there the lines can add up to
    more than the peak. On the CPU it does not, and torch may warn of a "block of unknown size".
    """

    def __init__(self, baseline: int | None, keeps_history: bool) -> None:
        self.baseline = baseline
        """Only a GPU's allocator counts memory from before the trace."""
        self.live: dict[int | None, Allocation] = {}
        self.level = self.peak = self.checked_peak = 0
        self.followed_peak = 0
        """The highest level inside a window. That is the peak that can be shown."""
        self.unfollowed: dict[int | None, int] = {}
        """The CPU's live allocations from between windows: the size at each address."""
        self.position = self.peak_position = 0
        """How many events there have been, now and at the followed peak."""
        self.unseen = self.most_unseen = 0
        """How far a GPU's own total is above what was reported to us, now and at most."""
        self.searched_bytes = 0
        """How much was left over from earlier passes when its holders were last searched for."""
        self.timeline = Timeline()
        self.reach = math.inf if keeps_history else _NEAR_EVENTS
        """Freed allocations are kept if they lived within so many events of the peak, or of now."""
        self._ended: list[Allocation] = []

    @property
    def has_missed_peak(self) -> bool:
        return self.peak > self.followed_peak * 1.02 + 2**16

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
            self.level -= self.unfollowed.pop(record.address, 0)
            if record.size > 0:
                self.live[record.address] = Allocation(event, record.size, self.position)
                self.level += record.size
            if self.baseline is not None:
                self.level = record.total - self.baseline
                self.unseen += self.level - expected
                self.most_unseen = max(self.most_unseen, self.unseen)
            if self.level > self.followed_peak:
                self.followed_peak, self.peak_position = self.level, self.position
                self.peak = max(self.peak, self.level)
            points.append(Moment(self.position, event.time_ns, self.level))
        if handed:
            _mark_inputs([*ended, *filter(None, map(self.live.get, handed))], handed)
        self.timeline.extend(points, ended)
        self._ended += ended

    def pass_over(self, changes: Iterable[tuple[int, int]]) -> None:
        """Enter the CPU's bare allocations and frees from between windows."""
        sizes, live, gone = self.unfollowed, self.live, []
        level = highest = self.level
        for address, size in changes:
            if size > 0:
                sizes[address], level = size, level + size
                highest = level if level > highest else highest
            elif sizes.pop(address, 0):
                level += size
            elif address in live:
                gone.append(live.pop(address))
                level += size
        self.jump(level, highest, gone)

    def jump(self, level: int, highest: int, gone: Sequence[Allocation] = ()) -> None:
        """Go to `level` by way of `highest`. Those allocations were freed on the way."""
        now, self.position = time.perf_counter_ns(), self.position + 2
        for allocation in gone:
            allocation.died, allocation.end = self.position - 1, between_windows(now)
        self.level, self.peak = level, max(self.peak, highest)
        self.timeline.extend(
            [Moment(self.position - 1, now, highest), Moment(self.position, now, level)], gone
        )
        self._ended += gone

    def keep_only(self, addresses: Container[int]) -> None:
        """End the other live allocations, after a time in which their frees were not recorded."""
        gone = [
            self.live.pop(a.address) for a in list(self.live.values()) if a.address not in addresses
        ]
        level = self.level - total(gone) if self.baseline is None else self.level
        self.jump(level, level, gone)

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

    def __init__(self, *, keeps_history: bool = False, windows: Windows | None = None) -> None:
        self.windows = windows
        """When to follow the thread, if not throughout."""
        self.has_paused = self.has_lost_frees = self.has_unfollowed_failure = False
        """Whether it has been between windows, and frees or a failure went unfollowed there."""
        self.notes: set[str] = set()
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
        self.carriers: list[Carrier] = []
        self.awaited: set[Path] = set()
        """The variables that kept graphs on purpose, for one backward pass through them all."""
        self.owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The modules and optimizers that ran."""
        self.keepers: dict[Hashable, Holder] = {}
        """By `maker`, what a census has found to hold the leftovers of earlier passes."""
        self.graph_keepers: dict[Hashable, Holder] = {}
        """The same for leftovers that only a graph holds: what holds that graph."""
        self.contained: set[Hashable] = set()
        """The makers whose leftovers a variable scan has seen in one container."""
        self.stocks: list[Stock] = []
        """The tensors that were not seen being made, as of the latest census of those."""
        self.still_needed: dict[str, StillNeeded] = {}
        self.backward_passes = self.optimizer_steps = self.scaler_steps = 0
        self.lines_run: set[tuple[str, int]] = set()
        """The user's lines that have run. They are part of the history."""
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

    def enter_places(self, places: Iterable[Place]) -> None:
        if self._keeps_history:
            self.lines_run.update(place.line for place in places)

    def add_device(self, device: str, baseline: int) -> DeviceLog:
        """The log of a device, which is new if this is its first use."""
        if device not in self.devices:
            known = None if device == "cpu" else baseline
            self.devices[device] = DeviceLog(known, self._keeps_history)
        return self.devices[device]

    @property
    def main_device(self) -> str:
        """The accelerator with the highest peak, or the CPU if none was used."""
        peaks = {name: log.peak for name, log in self.devices.items() if name != "cpu"}
        return max(peaks, key=peaks.__getitem__) if any(peaks.values()) else "cpu"

    def _enter_run(self, events: Iterable[Event], handed: Handed) -> None:
        by_device = collections.defaultdict(list)
        for event in events:
            by_device[event.record.device].append(event)
        for device in by_device.keys() - self.devices.keys():
            first = by_device[device][0].record
            self.add_device(device, first.total - first.size)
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
