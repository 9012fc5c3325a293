"""A polars frame as Arrow arrays, whose memory trials can share. Its own pickle is one `bytes`.

Pickling changes a frame: it joins small chunks and splits large ones, and chunks decide the order
in which floats are summed. So the Arrow form is taken from the frame that its pickle loads as.
"""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
from typing import Any

from closure_probe.compat.names import loaded_class
from closure_probe.worker.parcel import polars_frame

_SMALLEST_BYTES = 2**16
_PLAIN = re.compile(r"U?Int(8|16|32|64)|Float(32|64)|Boolean|String|Binary|Date|Datetime|Duration")


def is_shareable(obj: Any) -> bool:
    """Whether `obj` is a large frame with only those column types that Arrow returns unchanged."""
    if type(obj) is not loaded_class("polars.DataFrame") or not importlib.util.find_spec("pyarrow"):
        return False
    is_plain = all(_PLAIN.fullmatch(str(dtype.base_type())) for dtype in obj.dtypes)
    return is_plain and obj.estimated_size() >= _SMALLEST_BYTES


def through_arrow(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """A reduction that loads as the same frame as `reduction` does, over Arrow arrays.

    It is tried here. If it fails or gives another frame, `reduction` itself is returned.
    """
    with contextlib.suppress(Exception):  # an older pyarrow lacks some of polars' types
        make, arguments, state, *_ = reduction
        (frame := make(*arguments)).__setstate__(state)
        columns = [*map(_as_arrow, frame.get_columns())]
        if _form(polars_frame(columns)) == _form(frame):
            return polars_frame, (columns,)
    return reduction


def _as_arrow(column: Any) -> tuple[str, list[Any], dict[str, bool]]:
    newest = sys.modules["polars"].CompatLevel.newest()
    chunks = [chunk.to_arrow(compat_level=newest) for chunk in column.get_chunks()]
    return column.name, chunks, column.flags


def _form(frame: Any) -> list[tuple[Any, ...]]:
    """All that a program can see of a frame, other than its values."""
    return [(c.name, c.dtype, c.chunk_lengths(), c.flags) for c in frame.get_columns()]
