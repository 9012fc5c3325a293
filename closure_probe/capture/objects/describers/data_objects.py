"""Describers for arrays and tables. A table's members are its columns."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.describers.description import (
    Cells,
    Describer,
    Description,
    Share,
)
from closure_probe.compat import pandas_blocks
from closure_probe.compat.names import is_a
from closure_probe.display import counted, dimensions
from closure_probe.paths import Path

# NumPy arrays.


def describe_ndarray(array: Any) -> Description:
    numpy, shape = sys.modules["numpy"], array.shape

    def cell_path(position: int) -> Path:
        index = numpy.unravel_index(position, shape)
        return paths.item(position) if len(shape) == 1 else paths.expression(dimensions(index))

    has_cells = array.dtype == object and array.ndim
    cells = [Cells(numpy.asarray(array).ravel(), cell_path)] if has_cells else []
    return Description("array", f"{array.dtype.name} {dimensions(shape)}", cells=cells)


NUMPY: dict[str, Describer] = {"numpy.ndarray": describe_ndarray}


# SciPy's sparse matrices and arrays.


def describe_sparse(matrix: Any) -> Description:
    layout = f"{matrix.format} {matrix.dtype.name} {dimensions(matrix.shape)}"
    return Description("sparse", f"{layout}, {counted(matrix.nnz, 'stored value')}")


SCIPY: dict[str, Describer] = {
    "scipy.sparse.spmatrix": describe_sparse,
    "scipy.sparse.sparray": describe_sparse,
}


# Arrow tables, by column, and arrays.


def describe_arrow_table(table: Any) -> Description:
    names = table.schema.names
    unique = len(set(names)) == len(names)
    shares = [
        Share(
            paths.item(name if unique and paths.is_literal(name) else position),
            type(column).__name__,
            "column",
            _arrow_summary(column),
            column.get_total_buffer_size(),
        )
        for position, (name, column) in enumerate(zip(names, table.columns, strict=True))
    ]
    shares.sort(key=lambda share: -share.weight)
    summary = f"{counted(table.num_rows, 'row')}, {counted(table.num_columns, 'column')}"
    return Description("table", summary, {}, shares)


def describe_arrow_array(array: Any) -> Description:
    return Description("array", _arrow_summary(array), {})


def _arrow_summary(array: Any) -> str:
    return f"{array.type}, {counted(len(array), 'row')}"


ARROW: dict[str, Describer] = {
    "pyarrow.Table": describe_arrow_table,
    "pyarrow.RecordBatch": describe_arrow_table,
    "pyarrow.Array": describe_arrow_array,
    "pyarrow.ChunkedArray": describe_arrow_array,
}


# Polars frames, by column, and series.


def describe_polars_frame(frame: Any) -> Description:
    shares = [
        Share(
            _polars_column(series, position),
            "Series",
            "column",
            _polars_summary(series),
            _polars_weight(series),
        )
        for position, series in enumerate(frame.get_columns())
    ]
    shares.sort(key=lambda share: -share.weight)
    summary = f"{counted(frame.height, 'row')}, {counted(frame.width, 'column')}"
    return Description("frame", summary, {}, shares)


def describe_polars_series(series: Any) -> Description:
    return Description("column", _polars_summary(series), {})


def _polars_column(series: Any, position: int) -> Path:
    by_name = paths.is_literal(series.name)
    return paths.item(series.name) if by_name else paths.expression(f"[:, {position}]")


def _polars_weight(series: Any) -> int:
    """A column's bytes: polars' estimate, plus the 16 for each string that it leaves out."""
    views = 16 * len(series) if str(series.dtype) == "String" else 0
    return int(series.estimated_size() + views)


def _polars_summary(series: Any) -> str:
    return f"{series.dtype.base_type()}, {counted(len(series), 'row')}"


POLARS: dict[str, Describer] = {
    "polars.DataFrame": describe_polars_frame,
    "polars.Series": describe_polars_series,
}


# Pandas frames, by column.
#
# A frame pickles blocks that may each hold many columns, so its bytes are divided by weight.

_SAMPLED_CELLS = 2000

Borrow = Callable[[Any], Any]

_can_read_blocks = functools.cache(pandas_blocks.COLUMNS.works)


class _Columns(NamedTuple):
    """Columns that each weigh the same."""

    weight: int
    summary: str
    positions: Any


def describe_frame(frame: Any) -> Description:
    if not _can_read_blocks():
        return Description("object")
    with pandas_blocks.scratch_caches() as borrow:
        index, labels = borrow(frame.index), borrow(frame.columns).tolist()
        path_of = functools.partial(_column, labels, len(set(labels)) == len(labels))
        columns, cells = [], []
        for values, positions in pandas_blocks.blocks(frame):
            summary = _summary(borrow(values), len(index), borrow)
            if not _holds_objects(values):
                weight = _weight(values, borrow) // max(len(positions), 1)
                columns.append(_Columns(weight, summary, positions))
                continue
            sampled = max(_SAMPLED_CELLS // len(positions), 1)
            rows = values if values.ndim == 2 else [values]
            for column, position in zip(rows, positions.tolist(), strict=True):
                columns.append(_Columns(_weight(column, borrow, sampled), summary, [position]))
                if column.dtype == object:
                    cells.append(Cells(column, functools.partial(_cell, path_of(position))))
        weight = _index_weight(index, borrow)
    index_share = Share(paths.attribute("index"), type(index).__name__, "index", "", weight)
    summary = f"{counted(len(index), 'row')}, {counted(len(labels), 'column')}"
    return Description("frame", summary, {}, _shares(columns, index_share, path_of), cells=cells)


def describe_series(series: Any) -> Description:
    if not _can_read_blocks():
        return Description("object")
    [(values, _)] = pandas_blocks.blocks(series)
    with pandas_blocks.scratch_caches() as borrow:
        summary = _summary(borrow(values), len(values), borrow)
        cells = [Cells(values, functools.partial(_cell, Path()))] if values.dtype == object else []
    return Description("column", summary, {}, shares=(), cells=cells)


def _shares(
    columns: list[_Columns], index: Share, path_of: Callable[[int], Path]
) -> Iterator[Share]:
    """The columns and the index, heaviest first. Few are asked for, so each is made on demand."""
    parts: list[_Columns | Share] = [*columns, index]
    for piece in sorted(parts, key=lambda part: -part.weight):
        if isinstance(piece, Share):
            yield piece
        else:
            for position in piece.positions:
                yield Share(path_of(position), "Series", "column", piece.summary, piece.weight)


def _column(labels: list[Any], are_unique: bool, position: int) -> Path:
    by_label = are_unique and paths.is_literal(labels[position])
    return paths.item(labels[position]) if by_label else paths.expression(f".iloc[:, {position}]")


def _cell(column: Path, row: int) -> Path:
    return column / paths.expression(f".iloc[{row}]")


def _summary(values: Any, rows: int, borrow: Borrow) -> str:
    return f"{borrow(values.dtype).name}, {counted(rows, 'row')}"


def _holds_objects(values: Any) -> bool:
    return bool(values.dtype == object or getattr(values.dtype, "storage", None) == "python")


def _weight(values: Any, borrow: Borrow, sampled: int = _SAMPLED_CELLS) -> int:
    """An array's bytes in the pickle. For Python text, an even sample gives the estimate."""
    if borrow(borrow(values).dtype).name == "category":
        return int(values.codes.nbytes) + _index_weight(values.categories, borrow)
    if not _holds_objects(values):
        return int(values.nbytes)
    sample = values[:: max(len(values) // sampled, 1)]
    texts = {id(cell): len(cell) for cell in sample if type(cell) in (str, bytes)}
    return (sum(texts.values()) + 4 * len(sample)) * len(values) // max(len(sample), 1)


def _index_weight(index: Any, borrow: Borrow) -> int:
    if is_a(index, "pandas.RangeIndex"):
        return 0
    if is_a(borrow(index), "pandas.MultiIndex"):
        levels = sum(_index_weight(level, borrow) for level in index.levels)
        return levels + sum(int(codes.nbytes) for codes in index.codes)
    return _weight(pandas_blocks.values_of(index), borrow)


PANDAS: dict[str, Describer] = {
    "pandas.DataFrame": describe_frame,
    "pandas.Series": describe_series,
}
