"""How each allocation grows with the size, learned from a few sample runs.

A peak cannot be extrapolated by itself, because it moves: at a small batch it is in the optimizer,
and at a large one in the activations. Single allocations do grow simply. So each gets a polynomial,
and the largest run is replayed with the sizes that those give.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction

from closure_probe.compat.torch_events import ROUNDING, Form, slack_of
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.analysis.snapshot import most_of

Point = tuple[int, ...]
"""A size, with one number for each of its axes."""

Curve = tuple[float, ...]
"""A polynomial's coefficients, from the constant up."""


class Run:
    """One device's allocations, from building a step and calling it twice."""

    def __init__(
        self, allocations: Sequence[Allocation], built: int, stepped: int, *, is_rounded: bool
    ):
        """`built` and `stepped` are the log's positions at the start and end of the first call."""
        self.allocations, self.built, self.stepped = allocations, built, stepped
        self.is_rounded = is_rounded
        """Whether a GPU's allocator has rounded the sizes up from what was asked for."""

    @functools.cached_property
    def kinds(self) -> dict[Hashable, list[Allocation]]:
        """The allocations, grouped by a key that finds the same group in runs of other sizes.

        The key has the stage (building, first call or second call), the place and the operators.
        """
        found: dict[Hashable, list[Allocation]] = collections.defaultdict(list)
        for allocation in self.allocations:
            stage = (allocation.born > self.built) + (allocation.born > self.stepped)
            maker = allocation.place.line, allocation.place.module, allocation.operators
            found[
                stage, maker, allocation.is_scratch if allocation.born else allocation.role
            ].append(allocation)
        return dict(found)

    @functools.cached_property
    def most_live(self) -> collections.Counter[Hashable]:
        return collections.Counter({k: round(most_of(group)) for k, group in self.kinds.items()})

    @functools.cached_property
    def peak(self) -> int:
        return round(most_of(self.allocations))

    @functools.cached_property
    def first_peak(self) -> int:
        """The peak of the first call, above what was built."""
        own = (
            allocation
            for allocation in self.allocations
            if self.built < allocation.born <= self.stepped
        )
        return round(most_of(own))

    def ends(self) -> list[tuple[int, Allocation]]:
        """Each allocation twice, in order of time: with 1 as it is made, and -1 as it is freed."""
        ends = [(at, sign, a) for a in self.allocations for at, sign in ((a.born, 1), (a.died, -1))]
        return [(sign, a) for _, sign, a in sorted(ends, key=lambda end: end[:2])]

    @property
    def rounding(self) -> int:
        """The most by which rounding small allocations can have raised their sum."""
        return ROUNDING * len(self.allocations) if self.is_rounded else 0


class Growth:
    """The peak as a function of the first axis. Predictions keep this, and are pickled with it."""

    def __init__(self, levels: set[Curve], headroom: float) -> None:
        self._levels = levels
        self.headroom = headroom
        """The share of a budget to leave free, for what the fit cannot know."""

    def peak_at(self, size: int) -> int:
        return round(max(_value(level, size) for level in self._levels))


class Surface:
    """The peak as a function of all axes. Unlike a `Fit`, it is plain data."""

    def __init__(self, corner: Point, ends: Sequence[tuple[int, tuple[Curve, ...]]]) -> None:
        """`ends` has each allocation and free in order: its sign, and its curve on each axis."""
        numbers: dict[tuple[Curve, ...], int] = {}
        self._ends = [(sign, numbers.setdefault(curves, len(numbers))) for sign, curves in ends]
        self._corner, self._curves = corner, list(numbers)

    def peak_at(self, size: Point) -> int:
        sizes = [
            max(
                _value(first, size[0]) * math.prod(map(_ratio, others, size[1:], self._corner[1:])),
                0,
            )
            for first, *others in self._curves
        ]
        return round(max(itertools.accumulate(s * sizes[n] for s, n in self._ends), default=0))


class Fit:
    """How each allocation of the largest run grows along each axis. The axes' effects multiply.

    The largest run's size is the `corner`. An allocation's *twins* are the same allocation in the
    other runs, and its curve is fitted to their sizes.
    """

    def __init__(self, runs: Mapping[Point, Run]) -> None:
        self.corner = max(runs)
        self.run = runs[self.corner]
        self.arms = [
            {p[n]: run for p, run in sorted(runs.items()) if _is_on_arm(p, self.corner, n)}
            for n in range(len(self.corner))
        ]
        """For each axis, the runs that differ from the largest only there."""
        self.uneven: set[Allocation] = set()
        """Those made in loops whose length, and whose memory, follow the size in steps."""
        self._twins: list[dict[Allocation, list[tuple[int, Allocation]]]] = []
        self._curves: list[dict[Allocation, list[Curve]]] = []
        for arm in self.arms:
            self._add_axis(arm)

    def _add_axis(self, arm: Mapping[int, Run]) -> None:
        twins: dict[Allocation, list[tuple[int, Allocation]]] = {}
        curves: dict[Allocation, list[Curve]] = {}
        for kind, allocations in self.run.kinds.items():
            having = {size: run.kinds[kind] for size, run in arm.items() if kind in run.kinds}
            alike = {
                size: group for size, group in having.items() if len(group) == len(allocations)
            }
            # At size 1 torch makes views where it otherwise makes copies.
            if having.keys() - alike.keys() <= ({1} if len(alike) > 2 else set()):
                for n, allocation in enumerate(allocations):
                    twins[allocation] = [(size, group[n]) for size, group in alike.items()]
                    points = tuple((size, twin.size) for size, twin in twins[allocation])
                    curves[allocation] = _curves(points, self.run.is_rounded)
            else:
                # A loop whose length depends on the size grows as the most that it holds at once.
                [whole] = _curves(tuple((s, arm[s].most_live[kind]) for s in having), False)
                held = self.run.most_live[kind]
                errors = (abs(_value(whole, s) - arm[s].most_live[kind]) for s in having)
                rounding = ROUNDING * len(allocations) if self.run.is_rounded else 0
                if max(errors) > held / 20 + rounding:
                    self.uneven.update(allocations)
                curves |= {a: [tuple(c * a.size / held for c in whole)] for a in allocations}
        self._twins.append(twins)
        self._curves.append(curves)

    def lent_to(self, run: Run) -> Fit:
        """A fit for another run at the corner, such as one with fewer layers, from these curves.

        Each allocation grows as the one here that is most like it. That is a guess, to be checked.
        """
        alike = collections.defaultdict(list)
        for own in self.run.allocations:
            alike[own.maker, own.size].append(own)
        by_size = {own.size: own for own in reversed(self.run.allocations) if own.is_the_models}
        by_size = {own.size: own for own in self.run.allocations} | by_size
        turns = {key: itertools.cycle(group) for key, group in alike.items()}
        fit = Fit({self.corner: run})
        for allocation in run.allocations:
            turn = turns.get((allocation.maker, allocation.size))
            if model := next(turn) if turn else by_size.get(allocation.size):
                for theirs, ours in zip(fit._curves, self._curves, strict=True):
                    theirs[allocation] = ours[model]
        return fit

    def at(self, size: Point, *, fastest: bool = False) -> Run:
        """The predicted run at `size`.

        Where rounding leaves several curves possible, this takes the slowest growing, or the
        `fastest`.
        """
        run = self.run
        sizes = (
            round(_value(self._curve(allocation, size, fastest), size[0]))
            for allocation in run.allocations
        )
        allocations = [
            dataclasses.replace(allocation, size=max(size, 0))
            for allocation, size in zip(run.allocations, sizes, strict=True)
        ]
        return Run(allocations, run.built, run.stepped, is_rounded=run.is_rounded)

    def explains(self, size: Point, run: Run) -> bool:
        """Whether this gives a real run's peak to the byte, or else to the allocator's rounding."""
        slack = run.rounding + run.peak // 50 if run.is_rounded else 0
        return abs(self.at(size).peak - run.peak) <= slack

    def with_shapes_at(self, size: Point) -> Run:
        """The predicted run at `size`, with the tensors' shapes extrapolated too."""
        scaled = self.at(size)
        for allocation, own in zip(scaled.allocations, self.run.allocations, strict=True):
            if allocation.size != own.size and (form := own.form):
                sides = (self._side(own, side, size) for side in range(len(form.shape)))
                allocation.known_form = Form(tuple(sides), form.dtype)
        return scaled

    def levels(self, size: Point) -> set[Curve]:
        """The bytes in use after each allocation, each as a curve in the first axis.

        The other axes stay as in `size`. At any size, the peak is the highest of these curves.
        """
        curves = {a: self._curve(a, size, False) for a in self.run.allocations}
        level: Curve = (0.0,) * (HIGHEST_DEGREE + 1)
        found = {level}
        for sign, allocation in self.run.ends():
            level = tuple(a + sign * b for a, b in zip(level, curves[allocation], strict=True))
            if sign > 0:
                found.add(level)
        return found

    def surface(self) -> Surface:
        curves = [(sign, tuple(axis[a][0] for axis in self._curves)) for sign, a in self.run.ends()]
        return Surface(self.corner, curves)

    def _curve(self, allocation: Allocation, size: Point, fastest: bool) -> Curve:
        first, *others = (curves[allocation][-1 if fastest else 0] for curves in self._curves)
        factor = math.prod(map(_ratio, others, size[1:], self.corner[1:]))
        return tuple(coefficient * factor for coefficient in first)

    def _side(self, allocation: Allocation, side: int, size: Point) -> int:
        """The predicted length of one dimension of an allocation's shape."""
        length = float(allocation.shape[side])
        for twins, wanted, run in zip(self._twins, size, self.corner, strict=True):
            alike = (
                pair
                for pair in twins.get(allocation, ())
                if len(pair[1].shape) == len(allocation.shape)
            )
            if points := tuple((at, twin.shape[side]) for at, twin in alike):
                length *= _ratio(_curves(points, False)[0], wanted, run)
        return round(length)


def _is_on_arm(point: Point, corner: Point, axis: int) -> bool:
    return all(a == b for n, (a, b) in enumerate(zip(point, corner, strict=True)) if n != axis)


@functools.lru_cache(maxsize=4096)
def _curves(points: Points, is_rounded: bool) -> list[Curve]:
    """The curves that could give one allocation's sizes, the slowest growing first."""
    fits = fits_of_rounded(points) if is_rounded else [fit_polynomial(points)]
    return [(*map(float, curve), *[0.0] * (HIGHEST_DEGREE + 1 - len(curve))) for curve in fits]


def _value(curve: Curve, size: int) -> float:
    constant, linear, quadratic = curve
    return constant + (linear + quadratic * size) * size


def _ratio(curve: Curve, size: int, run: int) -> float:
    return _value(curve, size) / (_value(curve, run) or 1)


# Fit a polynomial to the bytes that one allocation took at a few sample sizes.

HIGHEST_DEGREE = 2
_NOISE = Fraction(1, 50)

Polynomial = tuple[Fraction, ...]
"""Coefficients, from the constant up."""

Points = tuple[tuple[int, int], ...]


def fits_of_rounded(points: Points) -> list[Polynomial]:
    """The polynomials that a GPU's allocator could have rounded up to `points`, slowest first.

    Most tensors grow as a plain power of the size, so those are tried first.
    """
    slack = [slack_of(y) for _, y in points]

    def explains(polynomial: Polynomial, *, either_way: bool = False) -> bool:
        errors = (y - _exact_value(polynomial, x) for x, y in points)
        return all((abs(e) if either_way else e) < s for e, s in zip(errors, slack, strict=True))

    degrees = range(min(HIGHEST_DEGREE, len(points) - 1) + 1)
    powers = [(*[Fraction(0)] * d, min(Fraction(y, x**d) for x, y in points)) for d in degrees]
    if found := list(filter(explains, powers)):
        return found
    mixed = (_least_squares(points, degree) for degree in degrees[1 : len(points) - 1])
    return [candidate for candidate in mixed if explains(candidate, either_way=True)][:1] or [
        fit_polynomial(points)
    ]


def fit_polynomial(points: Points) -> Polynomial:
    """The polynomial of lowest degree that fits `points` exactly, or else an approximation.

    The fit must be exact, since a term that is tiny here may dominate at a large size. Where none
    is, the cause is usually data, or a kernel that changes its scratch space at some size. The
    result is then a line with the median slope, unless the slope rises at every point.
    """
    checkable = max(len(points) - 2, min(len(points) - 1, 1))
    for degree in range(min(HIGHEST_DEGREE, checkable) + 1):
        polynomial = _least_squares(points, degree)
        if all(_exact_value(polynomial, x) == y for x, y in points):
            return polynomial
    slopes = [Fraction(y1 - y0, x1 - x0) for (x0, y0), (x1, y1) in itertools.pairwise(points)]
    if all(0 <= a * (1 + _NOISE) < b for a, b in itertools.pairwise(slopes)):
        return polynomial
    slope, (x, y) = max(statistics.median_low(slopes), Fraction(0)), points[-1]
    return y - slope * x, slope


def _exact_value(polynomial: Polynomial, x: int) -> Fraction:
    return sum((c * x**degree for degree, c in enumerate(polynomial)), Fraction(0))


def _least_squares(points: Points, degree: int) -> Polynomial:
    """The least-squares fit, solved in fractions so that an exact fit has no error at all."""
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
