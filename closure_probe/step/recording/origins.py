"""Find the place in the forward pass that made an autograd node.

Torch gives each new node the next sequence number of its thread. Each `Place` notes the counter as
it begins, so a node's number tells its place. That is how memory that a backward pass allocates is
charged to a line of the forward pass.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Sequence

from closure_probe.compat.torch_events import Operator
from closure_probe.step.recording.places import Place

_REMEMBERED_NODES, _REMEMBERED_PASSES = 20_000, 256


class Origins:
    """Where recent autograd nodes were made.

    Each thread numbers its own nodes. With `create_graph`, a GPU's autograd thread makes nodes
    during a backward pass. Those go to the line that started that pass, as they do on the CPU.
    """

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Place]] = []
        self._by_thread: dict[int | None, list[tuple[int, Place]]] = {}
        self.backward_passes = self._last_consumed = 0
        self._consumed: dict[tuple[str, int], dict[int, int]] = {}
        """By line and then by backward pass, the latest of the line's nodes that the pass ran."""

    @property
    def has_other_threads(self) -> bool:
        return bool(self._by_thread)

    def add_maker(self, maker: Operator, place: Place) -> None:
        """Note that another thread made nodes, from `maker`'s number on, during `place`."""
        starts = self._by_thread.setdefault(maker.thread, [])
        if not starts or starts[-1][1] is not place:
            starts.append((maker.sequence or 0, place))

    def extend(self, trail: Sequence[Place]) -> None:
        """Note which sequence numbers were given out at each place of a trail."""
        for place, following in itertools.pairwise(trail):
            if place.sequence != following.sequence:
                place.makes_graph = True
                self._spans.append((place.sequence, following.sequence, place))

    def add_consumed(self, sequence: int, origin: Place) -> None:
        """Note that a backward pass ran a node.

        A pass goes from later nodes to earlier ones, so a number that does not fall starts a new
        pass.
        """
        self.backward_passes += sequence >= self._last_consumed
        self._last_consumed = sequence
        passes = self._consumed.setdefault(origin.line, {})
        passes.setdefault(self.backward_passes, sequence)
        if len(passes) > _REMEMBERED_PASSES:
            del passes[next(iter(passes))]

    def are_awaited(self, line: tuple[str, int], sequences: Sequence[int]) -> bool:
        """Whether a single backward pass ran most of these nodes, which `line` made.

        If so, the program kept their graphs on purpose, as when it sums losses before `backward()`.
        """
        latest = sorted(self._consumed.get(line, {}).values())
        passes = collections.Counter(bisect.bisect_left(latest, sequence) for sequence in sequences)
        del passes[len(latest)]  # no pass has run these
        return max(passes.values(), default=0) * 2 > len(sequences)

    def trim(self) -> None:
        del self._spans[:-_REMEMBERED_NODES]
        for starts in self._by_thread.values():
            del starts[:-_REMEMBERED_NODES]

    def of(self, sequence: int, thread: int | None) -> Place | None:
        """The place that made a node, if it is remembered. `thread` is None for the traced one."""
        if thread is not None:
            starts = self._by_thread.get(thread, [])
            position = bisect.bisect(starts, sequence, key=lambda start: start[0]) - 1
            return starts[position][1] if position >= 0 else None
        position = bisect.bisect(self._spans, sequence, key=lambda span: span[0]) - 1
        is_known = position >= 0 and sequence < self._spans[position][1]
        return self._spans[position][2] if is_known else None
