"""Pandas frames, by column.

A frame pickles blocks that may each hold many columns, so its bytes are divided by weight.
"""

from __future__ import annotations

import sys
from typing import Any

from closure_probe import paths
from closure_probe.capture.describers.description import Describer, Description, Share, counted
from closure_probe.capture.describers.numpy_objects import notable_cells

_SAMPLE = 2000


def describe_frame(frame: Any) -> Description:
    shares = [Share(".index", type(frame.index).__name__, "index", "", _weight(frame.index))]
    members: dict[str, object] = {}
    for position, (label, column) in enumerate(frame.items()):
        by_label = paths.is_literal(label) and frame.columns.is_unique
        suffix = paths.item("", label) if by_label else f".iloc[:, {position}]"
        shares.append(Share(suffix, "Series", "column", _summary(column), _weight(column)))
        members.update(_cells(column, suffix))
    summary = f"{counted(len(frame), 'row')}, {counted(len(frame.columns), 'column')}"
    return Description("frame", summary, members, shares)


def describe_series(series: Any) -> Description:
    return Description("column", _summary(series), _cells(series, ""), shares=())


def _summary(column: Any) -> str:
    return f"{column.dtype.name}, {counted(len(column), 'row')}"


def _cells(column: Any, suffix: str) -> dict[str, object]:
    if column.dtype != object:
        return {}
    return {f"{suffix}.iloc[{row}]": cell for row, cell in notable_cells(column.to_numpy())}


def _weight(column: Any) -> int:
    """A column's bytes in the pickle. For Python text, an even sample gives the estimate."""
    if column.dtype.name == "category":
        return int(column.array.codes.nbytes) + _weight(column.array.categories)
    if column.dtype != object and getattr(column.dtype, "storage", None) != "python":
        return int(column.nbytes)
    if isinstance(column, sys.modules["pandas"].MultiIndex):
        return int(column.nbytes)
    sample = column.array[:: max(len(column) // _SAMPLE, 1)]
    texts = {id(cell): len(cell) for cell in sample if type(cell) in (str, bytes)}
    return (sum(texts.values()) + 4 * len(sample)) * len(column) // max(len(sample), 1)


DESCRIBERS: dict[str, Describer] = {
    "pandas.DataFrame": describe_frame,
    "pandas.Series": describe_series,
}
