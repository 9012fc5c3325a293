"""A polars frame as Arrow arrays, whose memory trials can share. Its own pickle is one `bytes`."""

from __future__ import annotations

import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

from closure_probe.compat.classes import loaded_class

_SMALLEST_BYTES = 2**16
_PLAIN = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|Boolean|String|Binary|Date|Datetime|Duration")


def is_shareable(obj: Any) -> bool:
    """Whether `obj` is a large frame with only those column types that Arrow returns unchanged."""
    if type(obj) is not loaded_class("polars.DataFrame") or not importlib.util.find_spec("pyarrow"):
        return False
    is_plain = all(_PLAIN.fullmatch(str(each.base_type())) for each in obj.dtypes)
    return is_plain and obj.estimated_size() >= _SMALLEST_BYTES


def as_arrow(obj: Any) -> list[tuple[str, list[Any], dict[str, bool]]] | None:
    """Each column's name, chunks and flags, or None if `obj` is better left to its own pickle."""
    if not is_shareable(obj):
        return None
    table = obj.to_arrow(compat_level=sys.modules["polars"].CompatLevel.newest())
    if table.get_total_buffer_size() > 2 * obj.estimated_size() + 16 * obj.height * obj.width:
        return None  # a slice, whose buffers are those of the whole
    return [(name, table[name].chunks, obj[name].flags) for name in obj.columns]


def rebuilder() -> Callable[[Any], Any]:
    """The inverse of `as_arrow`, as a local function, so that it travels to workers by value."""

    def rebuild(columns: Any) -> Any:
        import polars
        import pyarrow

        def series(name: str, chunks: list[Any], flags: dict[str, bool]) -> Any:
            made = polars.from_arrow(pyarrow.chunked_array(chunks), rechunk=False).alias(name)
            is_sorted = flags["SORTED_ASC"] or flags["SORTED_DESC"]
            return made.set_sorted(descending=flags["SORTED_DESC"]) if is_sorted else made

        return polars.DataFrame([series(*column) for column in columns])

    return rebuild
