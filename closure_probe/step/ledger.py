"""What is allocated on each device, and what was at its peak."""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from closure_probe.compat.torch_profiler import Allocation
from closure_probe.step.places import Place
from closure_probe.tree import Finding
from closure_probe.usage import Usage

_MOST_POINTS = 1200


class Event(NamedTuple):
    time_ns: int
    allocation: Allocation
    place: Place
    """For an allocation in backward, the place in forward that caused it."""
    is_backward: bool
    running: Place
    """Where the thread was, which in a backward pass is not `place`."""


@dataclass(slots=True, eq=False)
class Block:
    event: Event
    is_freed: bool = False
    is_scratch: bool = False
    """Whether the operator that made it also freed it."""

    @property
    def size(self) -> int:
        return self.event.allocation.size


class Account:
    """One device's blocks."""

    def __init__(self, first: Allocation, keeps_history: bool) -> None:
        # Only a GPU's allocator reports on blocks from before the trace.
        self.baseline = None if first.device == "cpu" else first.total - first.size
        self.live: dict[int | None, Block] = {}
        self.level = self.peak = self.peak_ns = 0
        self.at_peak: list[Block] = []
        self.unheard = self.most_unheard = 0
        """How far a GPU's own total is above what was reported to us, now and at most."""
        self.timeline: list[tuple[int, int]] = []
        self.history: list[tuple[Block, bool]] | None = [] if keeps_history else None
        """Each block as it comes (True) and as it goes."""

    def enter(self, events: Sequence[Event]) -> None:
        """Book a run of allocations and frees.

        The levels come first, so that the live blocks are copied at most once.
        """
        sizes = {address: block.size for address, block in self.live.items()}
        peak_event = None
        for event in events:
            address, size = event.allocation.address, event.allocation.size
            expected = self.level + size
            self.level -= sizes.pop(address, 0)
            if size > 0:
                sizes[address] = size
                self.level += size
            if self.baseline is not None:
                self.level = event.allocation.total - self.baseline
                self.unheard += self.level - expected
                self.most_unheard = max(self.most_unheard, self.unheard)
            if self.level > self.peak:
                self.peak, self.peak_ns, peak_event = self.level, event.time_ns, event
            self.timeline.append((event.time_ns, self.level))
        self._thin_timeline()

        for event in events:
            if freed := self.live.pop(event.allocation.address, None):
                freed.is_freed = True
                freed.is_scratch = event.allocation.operator is freed.event.allocation.operator
                self._remember(freed, False)
            if event.allocation.size > 0:
                self.live[event.allocation.address] = block = Block(event)
                self._remember(block, True)
            if event is peak_event:
                self.at_peak = list(self.live.values())

    def _remember(self, block: Block, is_new: bool) -> None:
        if self.history is not None:
            self.history.append((block, is_new))

    def _thin_timeline(self) -> None:
        """Keep the lowest and the highest point of each stretch of time."""
        if len(self.timeline) <= _MOST_POINTS:
            return
        start, span = self.timeline[0][0], self.timeline[-1][0] - self.timeline[0][0] + 1
        stretches = itertools.groupby(
            self.timeline, lambda p: (p[0] - start) * _MOST_POINTS // 3 // span
        )
        by_level = (sorted(points, key=lambda point: point[1]) for _, points in stretches)
        self.timeline = [p for points in by_level for p in sorted({points[0], points[-1]})]


class Shortage(NamedTuple):
    """A failed allocation, and what each device held at that moment."""

    event: Event
    live: dict[str, list[Block]]
    running: tuple[str, int]
    """The line that was running, which in a backward pass is not the event's."""


class Ledger:
    def __init__(self, *, keeps_history: bool = False) -> None:
        self.start_ns = self.end_ns = time.perf_counter_ns()
        self.accounts: dict[str, Account] = {}
        self.shortage: Shortage | None = None
        self.explanation: Usage | None = None
        """The summary that went into an out-of-memory error, if one did."""
        self.gaps: set[str] = set()
        self.has_unreported = False
        self.module_findings: dict[tuple[str, str], Finding] = {}
        self._keeps_history = keeps_history

    def enter(self, events: Sequence[Event], end_ns: int) -> None:
        self.end_ns = end_ns
        for failed, run in itertools.groupby(events, lambda e: e.allocation.address is None):
            by_device = collections.defaultdict(list)
            for event in run:
                by_device[event.allocation.device].append(event)
            if failed:
                live = {name: list(each.live.values()) for name, each in self.accounts.items()}
                self.shortage = Shortage(event, live, event.running.line)
                continue
            for device, entries in by_device.items():
                if device not in self.accounts:
                    self.accounts[device] = Account(entries[0].allocation, self._keeps_history)
                self.accounts[device].enter(entries)
