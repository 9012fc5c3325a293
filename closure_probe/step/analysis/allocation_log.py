"""What is allocated on each device, and what was at its peak."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe.compat.torch_events import Allocation
from closure_probe.step.analysis.allocations import Block
from closure_probe.step.analysis.graphs import KeptGraph
from closure_probe.step.analysis.timeline import Point, Timeline
from closure_probe.step.recording.events import Event
from closure_probe.step.recording.modules import ModelFacts
from closure_probe.usage import Usage

_NEAR_EVENTS = 8000

Handed = Mapping[int, Sequence[int]]
"""By address, the times at which a tensor was an argument of a whole model."""


class Account:
    """One device's blocks."""

    def __init__(self, first: Allocation, keeps_history: bool) -> None:
        # Only a GPU's allocator reports on blocks from before the trace.
        self.baseline = None if first.device == "cpu" else first.total - first.size
        self.live: dict[int | None, Block] = {}
        self.level = self.peak = self.peak_ns = 0
        self.position = self.peak_position = 0
        """How many events there have been, now and at the peak."""
        self.unheard = self.most_unheard = 0
        """How far a GPU's own total is above what was reported to us, now and at most."""
        self.timeline = Timeline()
        self.reach = math.inf if keeps_history else _NEAR_EVENTS
        """Ended blocks are kept if they lived within so many events of the peak, or of now."""
        self._ended: list[Block] = []

    @property
    def blocks(self) -> list[Block]:
        return sorted([*self._ended, *self.live.values()], key=lambda block: block.born)

    def enter(self, events: Iterable[Event], handed: Handed) -> None:
        """Book a run of allocations and frees."""
        ended, points = [], []
        for event in events:
            self.position += 1
            allocation, expected = event.allocation, self.level + event.allocation.size
            if freed := self.live.pop(allocation.address, None):
                freed.died, freed.end = self.position, event
                self.level -= freed.size
                ended.append(freed)
            if allocation.size > 0:
                self.live[allocation.address] = Block(event, allocation.size, self.position)
                self.level += allocation.size
            if self.baseline is not None:
                self.level = allocation.total - self.baseline
                self.unheard += self.level - expected
                self.most_unheard = max(self.most_unheard, self.unheard)
            if self.level > self.peak:
                self.peak, self.peak_position = self.level, self.position
                self.peak_ns = event.time_ns
            points.append(Point(self.position, event.time_ns, self.level))
        if handed:
            _mark_inputs([*ended, *filter(None, map(self.live.get, handed))], handed)
        self.timeline.extend(points, ended)
        self._ended += ended

    def forget(self, kept: Iterable[int]) -> None:
        """Drop the ended blocks that are near neither the peak, nor now, nor a `kept` position."""
        near, reach = {self.peak_position, self.position, *kept}, self.reach
        if len(self._ended) > reach:
            spans = [(position - reach, position + reach) for position in near]
            self._ended = [
                block
                for block in self._ended
                if any(block.born < last and first < block.died for first, last in spans)
            ]


def _mark_inputs(blocks: Iterable[Block], handed: Handed) -> None:
    for block in blocks:
        times, place = handed.get(block.event.allocation.address or 0), block.place
        if times and not (block.known_role or place.module or place.makes_graph):
            later = times[bisect.bisect(times, block.event.time_ns) :][:1]
            if later and (block.end is None or later[0] < block.end.time_ns):
                block.known_role = "inputs"


class Shortage(NamedTuple):
    """A failed allocation, and each device's position at that moment."""

    event: Event
    positions: dict[str, int]


class Ledger:
    def __init__(self, *, keeps_history: bool = False) -> None:
        self.start_ns = self.end_ns = time.perf_counter_ns()
        self.accounts: dict[str, Account] = {}
        self.shortage: Shortage | None = None
        self.explanation: Usage | None = None
        """The summary that went into an out-of-memory error, if one did."""
        self.gaps: set[str] = set()
        self.has_unreported = False
        self.models = ModelFacts()
        self.kept_graphs: dict[tuple[str, int], KeptGraph] = {}
        """By the line that made the tensors which keep them."""
        self.awaited: set[str] = set()
        """The paths that kept graphs for one backward pass through them all."""
        self.owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The modules and optimizers that ran."""
        self.backward_passes = self.optimizer_steps = 0
        self._keeps_history = keeps_history

    def enter(self, events: Sequence[Event], handed: Handed, end_ns: int) -> None:
        self.end_ns = end_ns
        if not events:
            self._enter_run([], handed)
        for failed, run in itertools.groupby(events, lambda e: e.allocation.address is None):
            if failed:
                self._enter_failure(list(run)[-1])
            else:
                self._enter_run(run, handed)
        failed_at = self.shortage.positions if self.shortage else {}
        for device, account in self.accounts.items():
            account.forget([failed_at[device]] if device in failed_at else [])

    def _enter_run(self, events: Iterable[Event], handed: Handed) -> None:
        by_device = collections.defaultdict(list)
        for event in events:
            by_device[event.allocation.device].append(event)
        for device in by_device.keys() - self.accounts.keys():
            self.accounts[device] = Account(by_device[device][0].allocation, self._keeps_history)
        for device, account in self.accounts.items():
            account.enter(by_device[device], handed)

    def _enter_failure(self, event: Event) -> None:
        self.shortage = Shortage(event, {n: each.position for n, each in self.accounts.items()})
        for account in self.accounts.values():
            for block in account.live.values():
                # It will outlive the pass that failed, as otherwise only a gradient does.
                if event.is_backward and block.event.is_backward:
                    block.known_role = block.known_role or "temporaries"
