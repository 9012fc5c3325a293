"""Progress bars. One goes on from its count, and is drawn on the worker's standard error."""

from __future__ import annotations

from typing import Any

from closure_probe.capture.sizing.graph import Graph
from closure_probe.repair.rebuilders.rule import Rule
from closure_probe.worker import rebuilding


def _if_drawn_elsewhere(bar: Any, graph: Graph) -> str | None:
    is_on_stream = any(bar.fp == stream for stream in rebuilding.streams().values())
    if is_on_stream and "container" not in vars(bar):
        return None
    return "is a plain bar on the worker's standard error, and not where yours is drawn"


RULES: dict[str, Rule] = {
    "tqdm.std.tqdm": Rule(
        rebuilding.reduce_bar,
        applies=lambda bar: "fp" in vars(bar),  # a disabled bar has none
        difference=_if_drawn_elsewhere,
    )
}
