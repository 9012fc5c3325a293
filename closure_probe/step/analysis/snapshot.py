"""The peak of a trace, with what came before and after it."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from closure_probe.step.analysis.allocation_log import Ledger
from closure_probe.step.analysis.allocations import Block, total
from closure_probe.step.analysis.graphs import KeptGraph
from closure_probe.step.recording.places import shown_name, statement_at


class Life(NamedTuple):
    """What a block would be after a change to the program."""

    size: float
    born: float
    died: float


def shrunk(blocks: Iterable[Block], factor: float) -> dict[Block, Life]:
    return {block: Life(block.size * factor, block.born, block.died) for block in blocks}


@dataclass(frozen=True)
class Moment:
    """The peak, or the moment when memory ran out."""

    ledger: Ledger
    around: Sequence[Block] = ()
    """All the blocks that lived near `position`, in order of birth."""
    position: float = 0
    time_ns: int = 0
    ran_out: bool = False

    @classmethod
    def of(cls, ledger: Ledger, device: str, failed_at: tuple[int, int] | None = None) -> Moment:
        """`failed_at` is a position and a time."""
        if (account := ledger.accounts.get(device)) is None:
            return cls(ledger, ran_out=failed_at is not None)
        position, time_ns = failed_at or (account.peak_position, account.peak_ns)
        first, last = position - account.reach, position if failed_at else position + account.reach
        near = [block for block in account.blocks if block.born <= last and first < block.died]
        return cls(ledger, near, position, time_ns, failed_at is not None)

    @classmethod
    def at_peak_of(cls, ledger: Ledger, blocks: Sequence[Block]) -> Moment:
        """For blocks that have other sizes than those which `ledger` recorded."""
        ends = _ends(blocks)
        levels = [0, *itertools.accumulate(size for _, size in ends)]
        position = ends[peak - 1][0] if (peak := levels.index(max(levels))) else -1
        times = (block.event.time_ns for block in blocks if block.born == position)
        return cls(ledger, blocks, position, next(times, 0))

    @functools.cached_property
    def blocks(self) -> list[Block]:
        """Those that are live."""
        return self.live(self.around)

    @functools.cached_property
    def bytes(self) -> int:
        return total(self.blocks)

    @functools.cached_property
    def by_role(self) -> dict[str, list[Block]]:
        """The blocks `around`, by role."""
        found = collections.defaultdict(list)
        for block in self.around:
            found[block.role].append(block)
        return found

    @property
    def kept_graphs(self) -> list[KeptGraph]:
        return list(self.ledger.kept_graphs.values())

    def live(self, blocks: Iterable[Block]) -> list[Block]:
        return [block for block in blocks if block.born <= self.position < block.died]

    def saving(self, changes: Mapping[Block, Life], added: float = 0) -> int:
        """How much lower the peak would be, with `changes` and with `added` bytes throughout.

        All is replayed, because a smaller peak may come at another time.
        """
        lives = (changes.get(b) or Life(b.size, b.born, b.died) for b in self.around)
        return max(self.bytes - round(most_of(lives) + added), 0)


def most_of(lives: Iterable[Life | Block]) -> float:
    """The most that `lives` hold at once."""
    return max(itertools.accumulate(size for _, size in _ends(lives)), default=0)


def _ends(lives: Iterable[Life | Block]) -> list[tuple[float, float]]:
    """The position of each birth and death, in order, with the change that it makes."""
    return sorted(
        end for each in lives for end in ((each.born, each.size), (each.died, -each.size))
    )


def path_of(line: tuple[str, int]) -> str:
    """What a finding calls the statement that a line is part of."""
    return f"{shown_name(line[0])}:{statement_at(*line)}"


def main_path(blocks: Iterable[Block]) -> str:
    """The path of the line that made the most of `blocks`."""
    sizes: collections.Counter[tuple[str, int]] = collections.Counter()
    for block in blocks:
        sizes[block.place.line] += block.size
    return path_of(sizes.most_common(1)[0][0])
