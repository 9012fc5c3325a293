"""From an open file to the graph of the pickle in it."""

from __future__ import annotations

from typing import Any, BinaryIO

from closure_probe.capture.objects.describers import register_describer
from closure_probe.capture.pickles import containers, machine, opcodes, shapes
from closure_probe.capture.pickles.machine import Shadow
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.totals import settle
from closure_probe.errors import FormatError

_DEEPEST = 500  # anything below is charged to its holder at this depth

register_describer(Shadow, shapes.describe)


def graph_of(file: BinaryIO) -> Graph:
    """The graph of a pickle file, whose objects are shadows. Raises `FormatError`."""
    try:
        with containers.opened(file) as (pickled, storages, total):
            reader = opcodes.OpcodeReader(pickled)
            result = machine.play(reader, storages)
            reader.check_ended()
    except opcodes.Malformed as error:
        raise FormatError(f"{file.name} {error}.") from None
    return graph_below(result, total)


def graph_below(root: Any, total: int) -> Graph:
    """The graph of a shadow or plain value, whose sizes add up to `total`."""
    graph = _graph(root if type(root) is Shadow else Shadow(type(root).__name__, 0))
    settle(graph, total)
    return graph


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
            graph.remainders.append(graph.add(object(), vertex))
            graph.sizes[-1] = shadow.folded
        pending += ((held, vertex, depth + 1) for held in reversed(shadow.held()))
    return graph
