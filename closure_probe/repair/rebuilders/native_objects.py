"""Handles on C state that can be made again: `ctypes` libraries, and LightGBM's datasets."""

from __future__ import annotations

import ctypes
from typing import Any

from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.compat import c_libraries
from closure_probe.repair.rebuilders.rule import Rule


def _if_raw_data_is_freed(dataset: Any) -> str | None:
    is_freed = dataset.data is None and dataset.used_indices is None
    return "it has freed its raw data, which free_raw_data=False would keep" if is_freed else None


def _without_handles(obj: Any) -> tuple[Any, ...]:
    """LightGBM makes a dataset's handle when it finds none."""
    state = {name: None if type(v) is ctypes.c_void_p else v for name, v in vars(obj).items()}
    return object.__new__, (type(obj),), state


def for_unnamed_classes() -> dict[type, Rule]:
    function = Rule(
        c_libraries.reduce_function, applies=c_libraries.library_of, is_always_needed=True
    )
    structure = Rule(first=c_libraries.reduce_structure, applies=lambda cls: not goes_by_name(cls))
    return {
        c_libraries.FUNCTION: function,
        type(ctypes.Structure): structure,
        type(ctypes.Union): structure,
    }


RULES: dict[str, Rule] = {
    "ctypes.CDLL": Rule(
        c_libraries.reduce_library,
        difference=lambda *_: "is loaded again, and its C state starts afresh",
        is_always_needed=True,
    ),
    "lightgbm.basic.Dataset": Rule(first=_without_handles, obstacle=_if_raw_data_is_freed),
}
