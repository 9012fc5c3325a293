"""The small sizes that a prediction runs.

A size has one or more axes, such as batch and length. The runs meet in a corner, where each axis is
at its largest, and from there one axis at a time goes down.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from closure_probe.step.prediction.growth import Point

Axes = Sequence[Sequence[int]]
"""The values to run on each axis, in rising order."""

FEWEST_RUNS = 5
_COMFORTABLE_BYTES = 2**31


def checked_target(size: object) -> Point:
    target = tuple(size) if isinstance(size, tuple) else (size,)
    is_whole = target and all(type(each) is int and each > 0 for each in target)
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
        values = sorted({each for each in chosen if type(each) is int and 0 < each < size})
        if len(values) < 2 or not all(each in values for each in chosen):
            raise ValueError(
                f"sizes must be two or more whole numbers from 1 to {size - 1}, not {chosen}."
            )
        return [values]
    points = [each for each in chosen if isinstance(each, tuple) and len(each) == len(size)]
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
    """A short axis is run as it is. The first has to vary, for `largest_size_within`."""
    if len(target) == 1 or max(target[1:]) <= FEWEST_RUNS:
        return [_values(_small_unit(target[0]), target[0]), *([each] for each in target[1:])]
    first, *others = target
    # Beside a small first axis, a later one can afford to stay clear of kernels' padding.
    units = (max(_small_unit(each), _power_below(min(each // 64, 8))) for each in others)
    axes = [_values(u, n) if n > FEWEST_RUNS else [n] for u, n in zip(units, others, strict=True)]
    return [_values(_small_unit(first), max(first, FEWEST_RUNS + 1)), *axes]


def affordable(target: Point, first_peak: int, *, is_rounded: bool) -> Axes:
    """A single axis, given the peak of its first default run. It is lower where that is heavy."""
    [size] = target
    unit, expected = _small_unit(size), 4 * first_peak
    while expected > _COMFORTABLE_BYTES and unit:
        expected, unit = expected // 2, unit // 2
    # A GPU rounds small blocks up so far that their growth does not show. It may be quadratic.
    while is_rounded and 0 < unit <= size // 128 and expected * 16 <= _COMFORTABLE_BYTES:
        expected, unit = expected * 4, unit * 2
    return [_values(unit, size)]


def points(axes: Axes) -> list[Point]:
    """All the sizes to run, smallest first."""
    corner = [values[-1] for values in axes]
    arms = {(*corner[:n], value, *corner[n + 1 :]) for n, each in enumerate(axes) for value in each}
    return sorted({*arms, inner_point(axes)})


def inner_point(axes: Axes) -> Point:
    """Below the corner on every axis that varies. It shows whether the axes multiply."""
    return tuple(values[(len(values) - 1) // 3] for values in axes)


def _small_unit(size: int) -> int:
    """A power of two, whose multiples suit most models."""
    return _power_below(min(size // 64, max(size // 512, 2)))


def _power_below(number: int) -> int:
    return 1 << max(number.bit_length() - 1, 0)


def _values(unit: int, size: int) -> list[int]:
    if size < 64:
        return [each for each in range(1, FEWEST_RUNS + 1) if each < size]
    return [unit * each for each in (2, 3, 4, 6, 8)] if unit else [2, 3, 4, 5, 6]
