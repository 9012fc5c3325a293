"""Polars frames, by column, and series."""

from __future__ import annotations

from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.describers.description import Describer, Description, Share
from closure_probe.display import counted

_STATE = ".__getstate__()"


def describe_frame(frame: Any) -> Description:
    shares = [
        Share(_suffix(series, position), "Series", "column", _summary(series), _weight(series))
        for position, series in enumerate(frame.get_columns())
    ]
    shares.sort(key=lambda share: -share.weight)
    summary = f"{counted(frame.height, 'row')}, {counted(frame.width, 'column')}"
    return Description("frame", summary, {}, shares, former_member=_STATE)


def describe_series(series: Any) -> Description:
    return Description("column", _summary(series), {}, former_member=_STATE)


def _suffix(series: Any, position: int) -> str:
    return paths.item("", series.name) if paths.is_literal(series.name) else f"[:, {position}]"


def _weight(series: Any) -> int:
    """The estimate leaves out the 16 bytes by which a column of texts finds each."""
    return int(series.estimated_size() + 16 * len(series) * (str(series.dtype) == "String"))


def _summary(series: Any) -> str:
    return f"{series.dtype.base_type()}, {counted(len(series), 'row')}"


DESCRIBERS: dict[str, Describer] = {
    "polars.DataFrame": describe_frame,
    "polars.Series": describe_series,
}
