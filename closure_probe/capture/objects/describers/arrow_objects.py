"""Arrow tables, by column, and arrays."""

from __future__ import annotations

from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.describers.description import Describer, Description, Share
from closure_probe.display import counted


def describe_table(table: Any) -> Description:
    names = table.schema.names
    unique = len(set(names)) == len(names)
    shares = [
        Share(
            paths.item(name if unique and paths.is_literal(name) else position),
            type(column).__name__,
            "column",
            _summary(column),
            column.get_total_buffer_size(),
        )
        for position, (name, column) in enumerate(zip(names, table.columns, strict=True))
    ]
    shares.sort(key=lambda share: -share.weight)
    summary = f"{counted(table.num_rows, 'row')}, {counted(table.num_columns, 'column')}"
    return Description("table", summary, {}, shares)


def describe_array(array: Any) -> Description:
    return Description("array", _summary(array), {})


def _summary(array: Any) -> str:
    return f"{array.type}, {counted(len(array), 'row')}"


DESCRIBERS: dict[str, Describer] = {
    "pyarrow.Table": describe_table,
    "pyarrow.RecordBatch": describe_table,
    "pyarrow.Array": describe_array,
    "pyarrow.ChunkedArray": describe_array,
}
