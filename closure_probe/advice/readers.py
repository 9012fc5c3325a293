"""The functions in a capture that get hold of one object, and what they read from it."""

from __future__ import annotations

import types
from collections.abc import Container, Hashable, Iterable
from typing import Any, NamedTuple

from closure_probe.advice.attribute_reads import Escapes, method_reads, reads_through
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects.variables import bindings
from closure_probe.capture.objects.wrappers import call_method, is_forwarder, layers
from closure_probe.compat import ray_tune


class Reader(NamedTuple):
    function: Any
    """None where the object is only called."""
    names: set[str]
    is_method: bool = False


def readers_of(
    capture: Capture, holder: Entry, among: Container[int] | None = None
) -> list[Reader]:
    """All that refers to `holder`, or only what does so `among` some vertices.

    Raises:
        Escapes: A reference cannot be followed.
    """
    graph, obj = capture.graph, holder.value
    among = range(len(graph.sizes)) if among is None else among
    readers = [_caller(obj)] if holder is capture.root else []
    references: set[Hashable] = set()
    for vertex, method in graph.of_type(types.MethodType):
        if method.__self__ is obj and vertex in among:
            references.add(vertex)
            function = next(layer for layer in layers(method.__func__) if not is_forwarder(layer))
            readers.append(Reader(function, method_reads(function), is_method=True))
    for vertex, function in graph.of_type(types.FunctionType):
        if vertex not in among or not graph.by_value(function):
            continue
        for name, value, binding in bindings(function):
            if value is obj:
                # Functions share one cell, but each has its own reference to a global.
                references.add(binding if binding.kind == "cell" else (vertex, name))
                if ray_tune.is_wrapper(function) or is_forwarder(function):
                    readers.append(_caller(obj))
                else:
                    readers.append(Reader(function, reads_through(function.__code__, name)))
    if len(references) != sum(referrer in among for referrer in graph.holders(holder.vertex)):
        raise Escapes("another object holds it too")
    return readers


def read_by(readers: Iterable[Reader]) -> set[str]:
    return {name for reader in readers for name in reader.names}


def _caller(obj: object) -> Reader:
    if call_method(obj) is None:
        raise Escapes("what it is used for does not show")
    return Reader(None, {"__call__"})
