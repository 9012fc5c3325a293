"""`explain`: the report on a pickle that exists already."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, BinaryIO

from closure_probe.advice.culprits import find_culprits
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.nodes import freeze
from closure_probe.capture.objects.describers import register_describer
from closure_probe.capture.pickles import containers, machine, opcodes, shapes
from closure_probe.capture.pickles.machine import Shadow
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.totals import settle
from closure_probe.errors import FormatError
from closure_probe.report import Report
from closure_probe.report.files import FilePath

_DEEPEST = 500  # anything below is charged to its holder at this depth

register_describer(Shadow, shapes.describe)


def explain(path: FilePath) -> Report:
    """Break down a pickle, a `torch.save` archive or a joblib dump, compressed or not.

    Nothing in it is imported or run. The sizes of a compressed file are those once unpacked.

    Raises:
        FormatError: The file is truncated, damaged or none of these, or unpacks to over 4 GiB.
    """
    with open_pickle(path) as file:
        return explain_file(file)


def open_pickle(path: FilePath) -> BinaryIO:
    if Path(path).exists() and not Path(path).is_file():
        raise FormatError(f"{path} is not a regular file.")
    return Path(path).open("rb")


def explain_file(file: BinaryIO) -> Report:
    try:
        with containers.opened(file) as (pickled, storages, total):
            reader = opcodes.Reader(pickled)
            result = machine.play(reader, storages)
            reader.check_ended()
    except opcodes.Malformed as error:
        raise FormatError(f"{file.name} {error}.") from None
    if type(result) is not Shadow:
        result = Shadow(type(result).__name__, 0)
    graph = _graph(result)
    settle(graph, total)
    with contextlib.closing(Capture(graph, "obj")) as capture:
        root = freeze(capture)
    return Report(Path(file.name).name, root, find_culprits([root]), subject="file")


def _graph(root: Shadow) -> Graph:
    """Number the shadows depth first, as the walk of a live object does."""
    graph = Graph()
    pending: list[tuple[Any, int, int]] = [(root, 0, 0)]
    while pending:
        shadow, holder, depth = pending.pop()
        if (vertex := graph.vertices.get(id(shadow))) is not None:
            graph.other_holders[vertex].append(holder)
            continue
        vertex = graph.add(shadow, holder)
        if depth == _DEEPEST:
            graph.sizes[vertex] = shadow.total
            continue
        graph.sizes[vertex] = shadow.size
        if shadow.folded:
            graph.tails.append(graph.add(object(), vertex))
            graph.sizes[-1] = shadow.folded
        pending += ((held, vertex, depth + 1) for held in reversed(shadow.held()))
    return graph
