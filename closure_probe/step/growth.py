"""How each allocation grows with the size, learned from a few small runs.

A peak cannot be extrapolated by itself, because it moves: at a small batch it is in the optimizer,
and at a large one in the activations. Single allocations do grow simply. So each gets a polynomial,
and the largest run is replayed with the sizes that those give.
"""

from __future__ import annotations

import collections
import functools
import itertools
import statistics
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction

from closure_probe.step.blocks import Block

_HIGHEST_DEGREE = 2
_NOISE = Fraction(1, 50)
_ROUNDING, _LARGEST_SMALL_BLOCK = 512, 2**20

Polynomial = tuple[Fraction, ...]
"""Coefficients, from the constant up."""

Curve = list[float]
Points = tuple[tuple[int, int], ...]


class Run:
    """One run's allocations, grouped by the place and operator that made them."""

    def __init__(self, history: Sequence[tuple[Block, bool]], *, is_rounded: bool) -> None:
        self.is_rounded = is_rounded
        """Whether the sizes are those of a GPU's blocks, and so above what was asked for."""
        self.sizes: dict[Hashable, list[int]] = collections.defaultdict(list)
        self.most_live: collections.Counter[Hashable] = collections.Counter()
        self.changes: list[tuple[Hashable, int, int]] = []
        """A kind, the block's position among its kind, and 1 or -1."""
        names: dict[Block, tuple[Hashable, int]] = {}
        live: collections.Counter[Hashable] = collections.Counter()
        for block, is_new in history:
            if is_new:
                event = block.event
                maker = event.place.line, event.place.module, event.allocation.operators
                kind = maker, block.is_scratch
                names[block] = kind, len(self.sizes[kind])
                self.sizes[kind].append(block.size)
            name, sign = names[block], 1 if is_new else -1
            live[name[0]] += sign * block.size
            self.most_live[name[0]] = max(self.most_live[name[0]], live[name[0]])
            self.changes.append((*name, sign))
        self.peak = max(
            itertools.accumulate(self.sizes[k][n] * s for k, n, s in self.changes), default=0
        )


class Growth:
    def __init__(self, runs: Mapping[int, Run]) -> None:
        largest = runs[max(runs)]
        curves = {kind: _curves(kind, runs) for kind in largest.sizes}
        self._levels, self._highest_levels = (_replayed(largest, curves, end) for end in (0, -1))

    def peak_at(self, size: int) -> int:
        return _highest(self._levels, size)

    def most_at(self, size: int) -> int:
        """The peak if each block that could grow in several ways grows in the fastest."""
        return _highest(self._highest_levels, size)


def _highest(levels: set[tuple[float, ...]], size: int) -> int:
    return round(max(a + (b + c * size) * size for a, b, c in levels))


def _replayed(
    run: Run, curves: Mapping[Hashable, list[list[Curve]]], choice: int
) -> set[tuple[float, ...]]:
    """The polynomial of each level that `run` reaches, with one `choice` of a block's curves."""
    totals = [0.0] * (_HIGHEST_DEGREE + 1)
    levels = {tuple(totals)}
    for kind, position, sign in run.changes:
        for degree, coefficient in enumerate(curves[kind][position][choice]):
            totals[degree] += sign * coefficient
        if sign > 0:
            levels.add(tuple(totals))
    return levels


def _curves(kind: Hashable, runs: Mapping[int, Run]) -> list[list[Curve]]:
    """For each block of one kind in the largest run, the ways in which it may grow."""
    having, largest = {s: run for s, run in runs.items() if kind in run.sizes}, runs[max(runs)]
    blocks = largest.sizes[kind]
    if len(having) > 1 and all(len(run.sizes[kind]) == len(blocks) for run in having.values()):
        series = (
            tuple((s, run.sizes[kind][n]) for s, run in having.items()) for n in range(len(blocks))
        )
        fits = (fits_of_rounded(each) if largest.is_rounded else [fit(each)] for each in series)
        return [[list(map(float, polynomial)) for polynomial in each] for each in fits]
    # A loop whose length depends on the size: its blocks grow as the most that it holds at once.
    whole = fit(tuple((size, run.most_live[kind]) for size, run in having.items()))
    held = largest.most_live[kind]
    return [[[float(coefficient) * block / held for coefficient in whole]] for block in blocks]


@functools.lru_cache(maxsize=4096)
def fits_of_rounded(points: Points) -> list[Polynomial]:
    """The ways to grow that a GPU's allocator could have rounded up to `points`, slowest first.

    A small block is less than 512 bytes above its tensor. A large one may also keep a remainder of
    up to 1 MiB. Most tensors grow as a plain power of the size, so those are tried first.
    """
    slack = [_ROUNDING + _LARGEST_SMALL_BLOCK * (y > _LARGEST_SMALL_BLOCK) for _, y in points]

    def explains(polynomial: Polynomial, *, either_way: bool = False) -> bool:
        errors = (y - _value(polynomial, x) for x, y in points)
        return all((abs(e) if either_way else e) < s for e, s in zip(errors, slack, strict=True))

    degrees = range(min(_HIGHEST_DEGREE, len(points) - 1) + 1)
    powers = [(*[Fraction(0)] * d, min(Fraction(y, x**d) for x, y in points)) for d in degrees]
    if found := list(filter(explains, powers)):
        return found
    mixed = (_least_squares(points, degree) for degree in degrees[1 : len(points) - 1])
    return [each for each in mixed if explains(each, either_way=True)][:1] or [fit(points)]


@functools.lru_cache(maxsize=4096)
def fit(points: Points) -> Polynomial:
    """The lowest degree that fits exactly, since a term that is tiny here may dominate later.

    Where none does, the cause is usually data, or a kernel that changes its scratch space at some
    size. Then only a curve that bends at every point is taken for one.
    """
    checkable = max(len(points) - 2, min(len(points) - 1, 1))
    for degree in range(min(_HIGHEST_DEGREE, checkable) + 1):
        polynomial = _least_squares(points, degree)
        if all(_value(polynomial, x) == y for x, y in points):
            return polynomial
    slopes = [Fraction(y1 - y0, x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(points)]
    if all(0 <= a * (1 + _NOISE) < b for a, b in itertools.pairwise(slopes)):
        return polynomial
    slope, (x, y) = max(statistics.median_low(slopes), Fraction(0)), points[-1]
    return y - slope * x, slope


def _value(polynomial: Polynomial, x: int) -> Fraction:
    return sum((c * x**degree for degree, c in enumerate(polynomial)), Fraction(0))


def _least_squares(points: Points, degree: int) -> Polynomial:
    """Solved in fractions, so that an exact fit has an error of exactly zero."""
    terms = range(degree + 1)
    rows = [
        [Fraction(sum(x ** (i + j) for x, _ in points)) for j in terms]
        + [Fraction(sum(y * x**i for x, y in points))]
        for i in terms
    ]
    for i in terms:
        rows[i] = [value / rows[i][i] for value in rows[i]]
        for other in terms:
            if other != i:
                rows[other] = [
                    a - rows[other][i] * b for a, b in zip(rows[other], rows[i], strict=True)
                ]
    return tuple(row[-1] for row in rows)
