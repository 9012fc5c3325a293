"""Which views of one storage may share a copy of it.

Pickle gives each tensor a storage of its own, and so do we: a view can be made to reach beyond its
elements, and would then see its neighbours' writes. The one exception is an RNN's weights, which
cuDNN needs in one buffer.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class View(NamedTuple):
    start: int
    end: int
    """In bytes, from the start of the storage."""
    rnn: int | None = None
    """Equal among the weights of one RNN."""


def number_copies(views: Sequence[View]) -> list[int]:
    """Give each view the number of its copy. Only an RNN's weights that do not overlap share."""
    copies = [0] * len(views)
    unused = itertools.count()
    open_ends: dict[int | None, list[tuple[int, int]]] = collections.defaultdict(list)
    for position in sorted(range(len(views)), key=lambda position: views[position].start):
        view = views[position]
        ends = open_ends[view.rnn]
        fits = view.rnn is not None and ends and ends[0][0] <= view.start
        copies[position] = heapq.heappop(ends)[1] if fits else next(unused)
        heapq.heappush(ends, (view.end, copies[position]))
    return copies
