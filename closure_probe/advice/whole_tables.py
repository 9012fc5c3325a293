"""`whole-table`: a selection of a Hugging Face dataset, which carries the table that it is from."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.compat.classes import is_a
from closure_probe.display import counted
from closure_probe.sizes import format_size


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
    by_table: dict[int, list[Entry]] = collections.defaultdict(list)
    for entry in capture.of_kind("dataset"):
        if is_a(entry.value, "datasets.arrow_dataset.Dataset") and last_typed(entry) is entry:
            by_table[id(entry.value.data)].append(entry)
    for entries in by_table.values():
        table, rows = entries[0].value.data, sum(len(entry.value) for entry in entries)
        carried = sum(entry.bytes for entry in entries)
        saved = carried - table.nbytes * rows // max(table.num_rows, 1)
        # A table on disk travels as its file's name, and so saves nothing.
        if saved >= max(heavy_bytes(capture), carried // 10):
            calls = "; ".join(f"{entry.path} = {entry.path}.flatten_indices()" for entry in entries)
            yield Tip(
                "whole-table",
                entries[0],
                f"It shows {counted(rows, 'row')}, and carries the whole table of "
                f"{format_size(carried)} that they were taken from.",
                f"Keep only those rows: {calls}.",
                saved,
            )
