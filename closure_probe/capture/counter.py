"""The exact length of a pickle, from the C pickler writing to nowhere."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from closure_probe.capture.reducer import Reducer, Reduction, dump
from closure_probe.compat import ray_core
from closure_probe.compat.picklers import pickler_class


class CountingSink:
    """A file that keeps only its length, and overflows past `capacity`."""

    def __init__(self) -> None:
        self.length = 0
        self.capacity = math.inf

    def write(self, data: Any) -> None:
        self.length += memoryview(data).nbytes
        if self.length > self.capacity:
            raise OverflowError


def count(obj: object, reductions: Mapping[int, Reduction]) -> int:
    """Pickle `obj`, taking reductions by `id` from `reductions`, and return the length."""

    def known(obj: object) -> Reduction | None:
        if (reduction := reductions.get(id(obj))) is None:
            return None
        function, args, state, items, pairs, setter = reduction
        items = None if items is None else iter(items)
        pairs = None if pairs is None else iter(pairs)
        return function, args, state, items, pairs, setter

    sink = CountingSink()
    dump(pickler_class(), obj, sink, known)
    return sink.length


def pickled_size(obj: object) -> int | None:
    """The length of Ray's pickle of `obj`, or None if there is none. No data is copied."""
    sink = CountingSink()
    try:
        with ray_core.unpinned_refs():
            dump(pickler_class(), obj, sink, Reducer().without_data)
    except Exception:
        return None
    return sink.length
