"""Polars frames, by column, and series."""

from __future__ import annotations

from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.describers.description import Describer, Description, Share
from closure_probe.display import counted
from closure_probe.paths import Path


def describe_frame(frame: Any) -> Description:
    shares = [
        Share(_column(series, position), "Series", "column", _summary(series), _weight(series))
        for position, series in enumerate(frame.get_columns())
    ]
    shares.sort(key=lambda share: -share.weight)
    summary = f"{counted(frame.height, 'row')}, {counted(frame.width, 'column')}"
    return Description("frame", summary, {}, shares)


def describe_series(series: Any) -> Description:
    return Description("column", _summary(series), {})


def _column(series: Any, position: int) -> Path:
    by_name = paths.is_literal(series.name)
    return paths.item(series.name) if by_name else paths.expression(f"[:, {position}]")


def _weight(series: Any) -> int:
    """A column's bytes: polars' estimate, plus the 16 for each string that it leaves out."""
    views = 16 * len(series) if str(series.dtype) == "String" else 0
    return int(series.estimated_size() + views)


def _summary(series: Any) -> str:
    return f"{series.dtype.base_type()}, {counted(len(series), 'row')}"


DESCRIBERS: dict[str, Describer] = {
    "polars.DataFrame": describe_frame,
    "polars.Series": describe_series,
}
