"""Which views of one storage may share a copy of it.

Pickle gives each tensor a storage of its own. Views that overlap must keep that, or one would see
the other's writes. Those that do not overlap keep it too, unless there is a reason to share.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

_FEW = 8


class View(NamedTuple):
    start: int
    end: int
    """In bytes, from the start of the storage."""
    is_weight: bool = False


def number_copies(views: Sequence[View]) -> list[int]:
    """Give each view a copy. Weights share, to keep an RNN flat, and so do very many views."""
    copies = [0] * len(views)
    unused = itertools.count()
    open_ends: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
    for position in sorted(range(len(views)), key=views.__getitem__):
        view = views[position]
        ends = open_ends[view.is_weight]
        shares = view.is_weight or len(views) > _FEW
        fits = shares and ends and ends[0][0] <= view.start
        copies[position] = heapq.heappop(ends)[1] if fits else next(unused)
        heapq.heappush(ends, (view.end, copies[position]))
    return copies
