"""Read a pandas frame by its blocks of columns, and leave it as it was.

The public way builds a `Series` for each column, which takes hundreds of times as long as pickling
a wide frame. Pandas also caches what is read from an array, and pickles that cache with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.compat.names import Feature

NAMES = (
    "pandas:DataFrame.__getstate__@_mgr",
    "pandas:Index._reset_cache@_cache",
    "pandas:Index._values",
)
COLUMNS = Feature("list the columns of pandas frames", NAMES)


def blocks(frame: Any) -> list[tuple[Any, Any]]:
    """Each array of a frame or series, with the positions of the columns that it holds."""
    return [(block.values, block.mgr_locs.as_array) for block in frame._mgr.blocks]


def values_of(index: Any) -> Any:
    """The array behind an index. `to_numpy` and `array` would convert or cache it."""
    return index._values


@contextlib.contextmanager
def scratch_caches() -> Iterator[Callable[[Any], Any]]:
    """Yield a function that returns its argument, whose cache is put back when the block ends."""
    saved: dict[int, tuple[Any, dict[str, Any] | None]] = {}

    def borrow(obj: Any) -> Any:
        if id(obj) not in saved:
            cache = getattr(obj, "_cache", None)
            saved[id(obj)] = obj, None if cache is None else dict(cache)
        return obj

    try:
        yield borrow
    finally:
        for obj, before in saved.values():
            if (cache := getattr(obj, "_cache", None)) is None:
                continue
            for name in cache.keys() - (before or {}).keys():
                del cache[name]
            if before is None:
                getattr(obj, "__dict__", {}).pop("_cache", None)
