"""The peak snapshot: the allocations at and around a peak, and what a change would save."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import KeptGraph
from closure_probe.step.recording.places import between_windows, shown_name, statement_at
from closure_probe.usage import Role


class Life(NamedTuple):
    """The size and lifetime that an allocation would have after a change to the program."""

    size: float
    born: float
    died: float


def shrunk(allocations: Iterable[Allocation], factor: float) -> dict[Allocation, Life]:
    """The changes, for `PeakSnapshot.saving`, that multiply each allocation's size by `factor`."""
    return {
        allocation: Life(allocation.size * factor, allocation.born, allocation.died)
        for allocation in allocations
    }


class Failure(NamedTuple):
    allocation: Allocation
    """The one that was asked for, as if it had been made."""
    room: int | None
    """What the process could still have had, in pieces of any size. Only a GPU tells."""


@dataclass(frozen=True)
class PeakSnapshot:
    """One device's allocations at its peak, or at the point where memory ran out."""

    log: AllocationLog
    around: Sequence[Allocation] = ()
    """All the allocations that lived near `position`, in the order in which they were made."""
    position: float = 0
    ran_out: bool = False
    failure: Failure | None = None
    """The allocation that failed, if the profiler recorded it."""

    @classmethod
    def of(cls, log: AllocationLog, device: str, failed_at: int | None = None) -> PeakSnapshot:
        """The snapshot at a device's peak, or else at the position where memory ran out."""
        ran_out = failed_at is not None
        if (device_log := log.devices.get(device)) is None:
            return cls(log, ran_out=ran_out)
        position = device_log.peak_position if failed_at is None else failed_at
        first = position - device_log.reach
        last = position if ran_out else position + device_log.reach
        near = [
            allocation
            for allocation in device_log.allocations
            if allocation.born <= last and first < allocation.died
        ]
        snapshot = cls(log, near, position, ran_out)
        level = device_log.level if ran_out else device_log.followed_peak
        if log.has_paused and level > snapshot.bytes:
            rest = Allocation(between_windows(), level - snapshot.bytes, 0)
            return dataclasses.replace(snapshot, around=[rest, *near])
        return snapshot

    @classmethod
    def at_peak_of(cls, log: AllocationLog, allocations: Sequence[Allocation]) -> PeakSnapshot:
        """The snapshot at the peak of `allocations`, whose sizes are predicted and not `log`'s."""
        ends = _ends(allocations)
        levels = [0, *itertools.accumulate(size for _, size in ends)]
        position = ends[peak - 1][0] if (peak := levels.index(max(levels))) else -1
        return cls(log, allocations, position)

    @functools.cached_property
    def allocations(self) -> list[Allocation]:
        """The allocations that are live at `position`."""
        return self.live(self.around)

    @functools.cached_property
    def bytes(self) -> int:
        return total(self.allocations)

    @functools.cached_property
    def by_role(self) -> dict[Role, list[Allocation]]:
        """All allocations in `around`, live or not, by role."""
        found = collections.defaultdict(list)
        for allocation in self.around:
            found[allocation.role].append(allocation)
        return found

    @property
    def kept_graphs(self) -> list[KeptGraph]:
        return list(self.log.kept_graphs.values())

    def live(self, allocations: Iterable[Allocation]) -> list[Allocation]:
        return [
            allocation
            for allocation in allocations
            if allocation.born <= self.position < allocation.died
        ]

    def saving(self, changes: Mapping[Allocation, Life], added: float = 0) -> int:
        """How much lower the peak would be, with `changes` and with `added` bytes throughout.

        Every allocation in `around` is replayed, because the new peak may come at another time.
        """
        lives = (changes.get(a) or Life(a.size, a.born, a.died) for a in self.around)
        return max(self.bytes - round(most_of(lives) + added), 0)


def most_of(lives: Iterable[Life | Allocation]) -> float:
    """The most bytes that `lives` hold at once."""
    return max(itertools.accumulate(size for _, size in _ends(lives)), default=0)


def _ends(lives: Iterable[Life | Allocation]) -> list[tuple[float, float]]:
    """The position of each allocation and free, in order, with the change in bytes."""
    return sorted(
        end for life in lives for end in ((life.born, life.size), (life.died, -life.size))
    )


def path_of(line: tuple[str, int]) -> str:
    """A finding's path for a line: `file:number`, with the first line of its statement."""
    return f"{shown_name(line[0])}:{statement_at(*line)}"


def main_path(allocations: Iterable[Allocation]) -> str:
    """The path of the line that allocated the most bytes among `allocations`.

    Memory that was not seen being made has no line, and so is passed over if any other has.
    """
    sizes: collections.Counter[tuple[str, int]] = collections.Counter()
    for allocation in allocations:
        sizes[allocation.place.line] += allocation.size
    lines = [line for line, _ in sizes.most_common()]
    return path_of(next((line for line in lines if line[1]), lines[0]))
