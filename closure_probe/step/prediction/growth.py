"""How each allocation grows with the size, learned from a few small runs.

A peak cannot be extrapolated by itself, because it moves: at a small batch it is in the optimizer,
and at a large one in the activations. Single allocations do grow simply. So each gets a polynomial,
and the largest run is replayed with the sizes that those give.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping, Sequence

from closure_probe.compat.torch_events import Form
from closure_probe.compat.torch_forms import ROUNDING
from closure_probe.step.analysis.allocations import Block
from closure_probe.step.analysis.snapshot import most_of
from closure_probe.step.prediction import polynomials
from closure_probe.step.prediction.polynomials import HIGHEST_DEGREE, Points

Point = tuple[int, ...]
"""A size, with one number for each of its axes."""

Curve = tuple[float, ...]
"""A polynomial's coefficients, from the constant up."""


class Run:
    """One device's blocks, from the building of a step and two calls of it."""

    def __init__(self, blocks: Sequence[Block], built: int, stepped: int, *, is_rounded: bool):
        """The positions `built` and `stepped` are those of the start and end of the first call."""
        self.blocks, self.built, self.stepped = blocks, built, stepped
        self.is_rounded = is_rounded
        """Whether the sizes are those of a GPU's blocks, and so above what was asked for."""

    @functools.cached_property
    def kinds(self) -> dict[Hashable, list[Block]]:
        """The blocks, by the stage, the place and the operator that made them."""
        found: dict[Hashable, list[Block]] = collections.defaultdict(list)
        for block in self.blocks:
            stage = (block.born > self.built) + (block.born > self.stepped)
            maker = block.place.line, block.place.module, block.operators
            found[stage, maker, block.is_scratch if block.born else block.role].append(block)
        return dict(found)

    @functools.cached_property
    def most_live(self) -> collections.Counter[Hashable]:
        return collections.Counter({k: round(most_of(each)) for k, each in self.kinds.items()})

    @functools.cached_property
    def peak(self) -> int:
        return round(most_of(self.blocks))

    @functools.cached_property
    def first_peak(self) -> int:
        """That of the first call, above what was built."""
        own = (block for block in self.blocks if self.built < block.born <= self.stepped)
        return round(most_of(own))

    @property
    def rounding(self) -> int:
        """The most by which rounding small blocks can have raised their sum."""
        return ROUNDING * len(self.blocks) * self.is_rounded


class Growth:
    """The peak as a function of the first axis. Predictions keep this, and are pickled with it."""

    headroom = 0.0
    """The share of a budget to leave free, for what the fit cannot know."""

    def __init__(self, levels: set[Curve], headroom: float) -> None:
        self._levels, self.headroom = levels, headroom

    def peak_at(self, size: int) -> int:
        return round(max(_value(level, size) for level in self._levels))


class Fit:
    """How each block of the largest run grows along each axis. The axes' effects multiply."""

    def __init__(self, runs: Mapping[Point, Run]) -> None:
        self.corner = max(runs)
        self.run = runs[self.corner]
        self.arms = [
            {p[n]: run for p, run in sorted(runs.items()) if _is_on_arm(p, self.corner, n)}
            for n in range(len(self.corner))
        ]
        """For each axis, the runs that differ from the largest only there."""
        self._twins: list[dict[Block, list[tuple[int, Block]]]] = []
        self._curves: list[dict[Block, list[Curve]]] = []
        for arm in self.arms:
            self._add_axis(arm)

    def _add_axis(self, arm: Mapping[int, Run]) -> None:
        twins: dict[Block, list[tuple[int, Block]]] = {}
        curves: dict[Block, list[Curve]] = {}
        for kind, blocks in self.run.kinds.items():
            having = {size: run.kinds[kind] for size, run in arm.items() if kind in run.kinds}
            alike = {size: each for size, each in having.items() if len(each) == len(blocks)}
            # At size 1 torch makes views where it otherwise makes copies.
            if having.keys() - alike.keys() <= ({1} if len(alike) > 2 else set()):
                for n, block in enumerate(blocks):
                    twins[block] = [(size, each[n]) for size, each in alike.items()]
                    points = tuple((size, twin.size) for size, twin in twins[block])
                    curves[block] = _curves(points, self.run.is_rounded)
            else:
                # A loop whose length depends on the size grows as the most that it holds at once.
                [whole] = _curves(tuple((s, arm[s].most_live[kind]) for s in having), False)
                held = self.run.most_live[kind]
                curves |= {b: [tuple(c * b.size / held for c in whole)] for b in blocks}
        self._twins.append(twins)
        self._curves.append(curves)

    def at(self, size: Point, *, fastest: bool = False) -> Run:
        """The run at `size`. Of the ways in which a rounded block may grow it takes the slowest."""
        run = self.run
        sizes = (round(_value(self._curve(block, size, fastest), size[0])) for block in run.blocks)
        blocks = [
            dataclasses.replace(block, size=max(each, 0))
            for block, each in zip(run.blocks, sizes, strict=True)
        ]
        return Run(blocks, run.built, run.stepped, is_rounded=run.is_rounded)

    def with_shapes_at(self, size: Point) -> Run:
        scaled = self.at(size)
        for block, own in zip(scaled.blocks, self.run.blocks, strict=True):
            if block.size != own.size and (form := own.form):
                sides = (self._side(own, side, size) for side in range(len(form.shape)))
                block.known_form = Form(tuple(sides), form.dtype)
        return scaled

    def levels(self, size: Point) -> set[Curve]:
        """Each level that the run reaches, by its first axis, with the others as in `size`."""
        curves = ((block, self._curve(block, size, False)) for block in self.run.blocks)
        ends = [(at, sign, c) for b, c in curves for at, sign in ((b.born, 1), (b.died, -1))]
        level: Curve = (0.0,) * (HIGHEST_DEGREE + 1)
        found = {level}
        for _, sign, curve in sorted(ends, key=lambda end: end[:2]):
            level = tuple(a + sign * b for a, b in zip(level, curve, strict=True))
            if sign > 0:
                found.add(level)
        return found

    def _curve(self, block: Block, size: Point, fastest: bool) -> Curve:
        first, *others = (curves[block][-1 if fastest else 0] for curves in self._curves)
        factor = math.prod(map(_ratio, others, size[1:], self.corner[1:]))
        return tuple(coefficient * factor for coefficient in first)

    def _side(self, block: Block, side: int, size: Point) -> int:
        length = float(block.shape[side])
        for twins, wanted, run in zip(self._twins, size, self.corner, strict=True):
            alike = (
                pair for pair in twins.get(block, ()) if len(pair[1].shape) == len(block.shape)
            )
            if points := tuple((at, twin.shape[side]) for at, twin in alike):
                length *= _ratio(_curves(points, False)[0], wanted, run)
        return round(length)


def _is_on_arm(point: Point, corner: Point, axis: int) -> bool:
    return all(a == b for n, (a, b) in enumerate(zip(point, corner, strict=True)) if n != axis)


@functools.lru_cache(maxsize=4096)
def _curves(points: Points, is_rounded: bool) -> list[Curve]:
    """The ways in which a block may grow, slowest first."""
    fits = polynomials.fits_of_rounded(points) if is_rounded else [polynomials.fit(points)]
    return [(*map(float, each), *[0.0] * (HIGHEST_DEGREE + 1 - len(each))) for each in fits]


def _value(curve: Curve, size: int) -> float:
    constant, linear, quadratic = curve
    return constant + (linear + quadratic * size) * size


def _ratio(curve: Curve, size: int, run: int) -> float:
    return _value(curve, size) / (_value(curve, run) or 1)
