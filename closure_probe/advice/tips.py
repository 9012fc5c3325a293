"""A finding together with the live entries that it is about, so that findings can be added up."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.tree import Finding

FATAL_CODES = ("unpicklable", "unloadable")
URGENT_CODES = (*FATAL_CODES, "owned-reference")
_DROPPING = ("unread", "already-passed", "equal-copies", "duplicate-storage")
_HEAVY_BYTES = 100_000


class Tip(NamedTuple):
    code: str
    entry: Entry
    message: str
    fix: str
    saves_bytes: int = 0
    needs: Sequence[Entry] = ()
    """What has to stay for the fix to work, as the original of a copy does."""

    @property
    def finding(self) -> Finding:
        return Finding(self.code, str(self.entry.path), self.message, self.fix, self.saves_bytes)


def compatible(tips: Iterable[Tip]) -> list[Tip]:
    """The tips that can all be followed. Of two that cannot, the earlier one stays."""
    kept: list[Tip] = []
    dropped, needed = set[Entry](), set[Entry]()
    for tip in tips:
        drops = tip.code in _DROPPING
        around = {holder for entry in tip.needs for holder in entry.lineage()}
        if dropped.isdisjoint(around) and not (drops and tip.entry in needed):
            kept.append(tip)
            needed |= around
            if drops:
                dropped.add(tip.entry)
    return kept


def saved_by(tips: Sequence[Tip]) -> int:
    """The bytes that the tips save together. One that is inside another's object adds nothing."""
    most: dict[Entry, int] = {}
    for tip in tips:
        most[tip.entry] = max(most.get(tip.entry, 0), tip.saves_bytes)
    below = dict.fromkeys(most, 0)
    total = 0
    for entry in sorted(most, key=lambda entry: -len(list(entry.lineage()))):
        saved = max(most[entry], below[entry])
        if holder := next(
            (ancestor for ancestor in list(entry.lineage())[1:] if ancestor in most), None
        ):
            below[holder] += saved
        else:
            total += saved
    return total


def heavy_bytes(capture: Capture) -> int:
    """The least saving that is worth a finding: 100 kB, and 1% of the total."""
    return max(_HEAVY_BYTES, capture.root.bytes // 100)
