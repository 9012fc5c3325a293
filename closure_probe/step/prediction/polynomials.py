"""Fit a polynomial to the bytes that one allocation took at a few sample sizes."""

from __future__ import annotations

import itertools
import statistics
from fractions import Fraction

from closure_probe.compat.torch_forms import slack_of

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
        errors = (y - _value(polynomial, x) for x, y in points)
        return all((abs(e) if either_way else e) < s for e, s in zip(errors, slack, strict=True))

    degrees = range(min(HIGHEST_DEGREE, len(points) - 1) + 1)
    powers = [(*[Fraction(0)] * d, min(Fraction(y, x**d) for x, y in points)) for d in degrees]
    if found := list(filter(explains, powers)):
        return found
    mixed = (_least_squares(points, degree) for degree in degrees[1 : len(points) - 1])
    return [candidate for candidate in mixed if explains(candidate, either_way=True)][:1] or [
        fit(points)
    ]


def fit(points: Points) -> Polynomial:
    """The polynomial of lowest degree that fits `points` exactly, or else an approximation.

    The fit must be exact, since a term that is tiny here may dominate at a large size. Where none
    is, the cause is usually data, or a kernel that changes its scratch space at some size. The
    result is then a line with the median slope, unless the slope rises at every point.
    """
    checkable = max(len(points) - 2, min(len(points) - 1, 1))
    for degree in range(min(HIGHEST_DEGREE, checkable) + 1):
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
