"""What planning has found out about a search, as plain data that a worker can return."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from closure_probe.step.prediction.growth import Surface
from closure_probe.step.prediction.search.keys import Values
from closure_probe.tree import Finding


@dataclass(frozen=True)
class Fitted:
    axes: tuple[str, ...]
    knots: Mapping[str, tuple[Any, ...]]
    """For each other key that matters, the values that were run."""
    aliases: Mapping[str, Mapping[Any, Any]]
    surfaces: Mapping[tuple[Any, ...], Surface]
    """One for each combination of `knots`."""
    findings: tuple[Finding, ...]
    """Those for the largest config."""
    doubt: str
    device: str
    card_bytes: int | None

    def bytes_at(self, values: Values) -> int:
        """The need of one config. Between two values that were run, it lies on a straight line."""
        point = tuple(values[name] for name in self.axes) or (1,)
        mixes = itertools.product(*(self._mix(name, values[name]) for name in self.knots))
        return round(
            sum(
                math.prod(share for _, share in mix)
                * self.surfaces[tuple(knot for knot, _ in mix)].peak_at(point)
                for mix in mixes
            )
        )

    def _mix(self, name: str, value: Any) -> list[tuple[Any, float]]:
        knots, value = self.knots[name], self.aliases.get(name, {}).get(value, value)
        if value in knots:
            return [(value, 1)]
        above = min(max(bisect.bisect(knots, value), 1), len(knots) - 1)
        low, high = knots[above - 1], knots[above]
        share = (value - low) / (high - low)
        return [(low, 1 - share), (high, share)]
