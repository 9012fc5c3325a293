"""Sizes as people type and read them."""

from __future__ import annotations

import math
import numbers
import re
from fractions import Fraction

Size = int | float | str
"""A number of bytes, or text such as ``"10MB"`` or ``"1.5 GiB"``."""

_DECIMAL = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BINARY = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_UNITS = {"": 1, "b": 1, **_DECIMAL, **{unit.lower(): size for unit, size in _BINARY.items()}}
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]*)\s*")
_ACCEPTED = (
    "Give a number of bytes that is not negative, or text such as '10MB', '10 MiB' or '1.5GB' "
    "(units: B, kB, MB, GB, TB, KiB, MiB, GiB, TiB)."
)


def parse_size(size: Size) -> int:
    """Return `size` in bytes. ``MB`` is 10^6 and ``MiB`` is 2^20, in any letter case."""
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match and match[2].lower() in _UNITS:
            return int(Fraction(match[1]) * _UNITS[match[2].lower()])
    elif isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(f"A {type(size).__name__} is not a size. {_ACCEPTED}")
    elif 0 <= size < math.inf:
        return int(size)
    raise ValueError(f"{size!r} is not a size. {_ACCEPTED}")


def format_size(size: int) -> str:
    """Return `size` in binary units, as Ray's own messages do."""
    for unit, scale in reversed(_BINARY.items()):
        if size >= scale or round(size * 1024 / scale, 1) == 1024:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def format_change(delta: int) -> str:
    return f"{'-' if delta < 0 else '+'}{format_size(abs(delta))}"


def format_apart(first: int, second: int) -> tuple[str, str]:
    """Format two sizes, in bytes where rounding would make different ones look equal."""
    if first != second and format_size(first) == format_size(second):
        return f"{first:,} B", f"{second:,} B"
    return format_size(first), format_size(second)
