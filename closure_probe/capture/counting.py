"""The exact length of a pickle, from the C pickler writing to nowhere."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from closure_probe.capture.reducing import PROTOCOL, Reduction, pickler_class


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

    class CountingPickler(pickler_class()):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            reduction = reductions.get(id(obj))
            if reduction is None:
                return super().reducer_override(obj)
            function, args, state, items, pairs, setter = reduction
            items = None if items is None else iter(items)
            pairs = None if pairs is None else iter(pairs)
            return function, args, state, items, pairs, setter

    sink = CountingSink()
    pickler = CountingPickler(sink, PROTOCOL)
    try:
        pickler.dump(obj)
    finally:
        reductions = {}  # the class lives until the next collection, and must not hold these
    return sink.length
