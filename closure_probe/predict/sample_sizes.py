"""Choose the sample sizes: the small sizes at which a prediction runs the step.

A size has one or more axes, such as batch and length. One run, the *corner*, has every axis at its
largest sample value. From there one axis at a time goes down, which makes that axis's *arm*. So
batches 2, 4, 8 and lengths 16, 32 give the corner (8, 32), and (4, 32), (2, 32) and (8, 16). One
more run, (2, 16), is smaller on both.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from closure_probe.predict.growth import Point

Axes = Sequence[Sequence[int]]
"""The values to run on each axis, in rising order."""

FEWEST_RUNS = 5
_COMFORTABLE_BYTES = 2**31
_MOST_STEPS = 16


def checked_target(size: object) -> Point:
    target = tuple(size) if isinstance(size, tuple) else (size,)
    is_whole = target and all(type(value) is int and value > 0 for value in target)
    if not is_whole or (target[0] < 3 and max(target) <= FEWEST_RUNS):
        raise ValueError(
            f"size must be a whole number from 3 up, or a tuple of whole numbers that are not all "
            f"tiny, not {size!r}. Trace a smaller one."
        )
    return target


def checked_axes(sizes: Iterable[object], size: int | Point) -> Axes:
    """The values that the user has chosen for each axis."""
    chosen = list(sizes)
    if isinstance(size, int):
        values = sorted({value for value in chosen if type(value) is int and 0 < value < size})
        if len(values) < 2 or not all(value in values for value in chosen):
            raise ValueError(
                f"sizes must be two or more whole numbers from 1 to {size - 1}, not {chosen}."
            )
        return [values]
    points = [point for point in chosen if isinstance(point, tuple) and len(point) == len(size)]
    is_whole = all(type(value) is int and value > 0 for point in points for value in point)
    if not (points and is_whole and len(points) == len(chosen)):
        raise ValueError(f"sizes must be tuples of {len(size)} whole numbers, not {chosen}.")
    axes = [sorted(set(values)) for values in zip(*points, strict=True)]
    for number, (values, wanted) in enumerate(zip(axes, size, strict=True)):
        if len(values) < 2 and values != [wanted]:
            raise ValueError(
                f"sizes must have two or more values in position {number}, or only {wanted}."
            )
    return axes


def default_axes(target: Point) -> Axes:
    """The sample values for each axis, where the user has chosen none.

    An axis with a tiny target is run at that target. The first axis always varies, because
    `largest_size_within` needs its growth.
    """
    if len(target) == 1 or max(target[1:]) <= FEWEST_RUNS:
        return [_values(_small_unit(target[0]), target[0]), *([value] for value in target[1:])]
    first, *others = target
    # The first axis is small, so later ones can afford values that kernels' padding does not hide.
    units = (max(_small_unit(other), _power_below(min(other // 64, 8))) for other in others)
    axes = [_values(u, n) if n > FEWEST_RUNS else [n] for u, n in zip(units, others, strict=True)]
    return [_values(_small_unit(first), max(first, FEWEST_RUNS + 1)), *axes]


def affordable(target: Point, first_peak: int, *, is_rounded: bool) -> Axes:
    """The sample values for a size with one axis, given the peak of its smallest default run.

    They are lower than the default where that run was heavy, and may be higher on a GPU.
    """
    [size] = target
    unit, expected = _small_unit(size), 4 * first_peak
    while expected > _COMFORTABLE_BYTES and unit:
        expected, unit = expected // 2, unit // 2
    # A GPU rounds small allocations up so far that it hides their growth, which may be quadratic.
    while is_rounded and 0 < unit <= size // 128 and expected * 16 <= _COMFORTABLE_BYTES:
        expected, unit = expected * 4, unit * 2
    return [_values(unit, size)]


def roomier(axes: Axes, target: Point) -> Iterator[Axes]:
    """Other sample values to try where the model refuses some, the smallest first.

    Each is a run of multiples of one step. It is not known which axis is at fault, so each is
    raised alone, and then all but the first.
    """
    steps = sorted({n for size in target for n in range(1, size // 2 + 1) if _is_round(n, size)})
    varying = [n for n, values in enumerate(axes) if len(values) > 1]
    groups = dict.fromkeys([*((n,) for n in reversed(varying)), tuple(varying[1:]), tuple(varying)])
    for step, group in itertools.product(steps[:_MOST_STEPS], filter(None, groups)):
        first = 2 if step == 1 else 1  # batch norm refuses a batch of 1
        raised = {
            n: [*range(first * step, target[n] + (len(target) > 1), step)][:FEWEST_RUNS]
            for n in group
        }
        others = [raised.get(n, values) for n, values in enumerate(axes)]
        if all(len(values) > 1 for values in raised.values()) and target not in points(others):
            yield others


def _is_round(step: int, size: int) -> bool:
    return step.bit_count() == 1 or size % step == 0


def run_up_to(most: int) -> list[int]:
    """Five consecutive multiples of a power of two, which end as near `most` as they can.

    Sizes that a power of two divides split evenly into micro-batches and patches.
    """
    step = _power_below(most // FEWEST_RUNS)
    return [*range(step, most + 1, step)][-FEWEST_RUNS:]


def points(axes: Axes) -> list[Point]:
    """All the sizes to run, smallest first."""
    corner = [values[-1] for values in axes]
    arms = {(*corner[:n], value, *corner[n + 1 :]) for n, axis in enumerate(axes) for value in axis}
    return sorted({*arms, inner_point(axes)})


def inner_point(axes: Axes) -> Point:
    """A size below the corner on every axis that varies, to check that the axes multiply."""
    return tuple(values[(len(values) - 1) // 3] for values in axes)


def skewed_point(axes: Axes) -> Point:
    """A size that is below the corner by another share on each axis, and so tells them apart."""
    return tuple(values[(n + 1) % max(len(values) - 1, 1)] for n, values in enumerate(axes))


def _small_unit(size: int) -> int:
    """The step between sample values: a power of two, whose multiples suit most models."""
    return _power_below(min(size // 64, max(size // 512, 2)))


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _values(unit: int, size: int) -> list[int]:
    if size < 64:
        return [value for value in range(1, FEWEST_RUNS + 1) if value < size]
    return [unit * factor for factor in (2, 3, 4, 6, 8)] if unit else [2, 3, 4, 5, 6]
