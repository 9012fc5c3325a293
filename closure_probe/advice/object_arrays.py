"""`object-array`: numbers that are held as Python objects, one by one."""

from __future__ import annotations

import collections
import numbers
import sys
from collections.abc import Iterator

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.compat.classes import is_a

_FLOAT_BYTES = 8


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
    for entry in capture.of_kind("array"):
        array = entry.value
        if entry.bytes < heavy_bytes(capture) or not is_a(array, "numpy.ndarray"):
            continue
        if array.dtype != object or last_typed(entry) is not entry:
            continue
        classes = collections.Counter(map(type, sys.modules["numpy"].asarray(array).flat))
        share = sum(n for cls, n in classes.items() if issubclass(cls, numbers.Real)) / array.size
        if share <= 0.5:
            continue
        fix = f"Store {entry.path}.astype(float) in its place."
        if share < 1:
            fix = (
                f"Keep the other values of {entry.path} apart, and call .astype(float) on the rest."
            )
        yield Tip(
            "object-array",
            entry,
            f"{'All' if share == 1 else 'Most'} of its cells are numbers. As objects they take "
            "four times the memory once loaded, and no two workers share them.",
            fix,
            max(int(share * (entry.bytes - array.size * _FLOAT_BYTES)), 0),
        )
