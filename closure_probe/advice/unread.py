"""`unread`: a heavy attribute that no code in the trainable can read."""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterator
from typing import Any

from closure_probe import paths
from closure_probe.advice.attribute_reads import Escapes, method_reads, reads_through, with_methods
from closure_probe.advice.leaving import leave_line
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.entries import Capture, Entry
from closure_probe.capture.members import attributes
from closure_probe.capture.variables import bindings
from closure_probe.capture.wrappers import call_method, is_forwarder, layers
from closure_probe.compat import ray_tune
from closure_probe.tree import Finding


def find(capture: Capture) -> Iterator[Finding]:
    heavy = heavy_bytes(capture)
    # What cannot be pickled is never looked into, and its repair may well read the attribute.
    broken = {e for vertex in capture.graph.failures for e in capture.owner(vertex).lineage()}
    for holder in capture.of_kind("object"):
        if holder.bytes < heavy or holder.member.step is not paths.variable or holder in broken:
            continue
        try:
            read = with_methods(type(holder.value), _direct_reads(capture, holder))
        except Escapes:
            continue
        for entry in holder.children:
            is_attribute = entry.member.step is paths.attribute
            if is_attribute and entry.member.key not in read and _is_held_once(holder, entry):
                saved = capture.retained_bytes(entry)
                if saved >= heavy:
                    message = "The trainable never reads it."
                    fix = (
                        f"Pass {leave_line(entry)} to guard() or probe(). Or set {entry.path} to "
                        "None while tuning, or keep it on another object."
                    )
                    yield Finding("unread", entry.path, message, fix, saved)


def _is_held_once(holder: Entry, entry: Entry) -> bool:
    return sum(value is entry.value for value in attributes(holder.value).values()) == 1


def _direct_reads(capture: Capture, holder: Entry) -> set[str]:
    """What is read through every reference to the object. Each one has to be accounted for."""
    graph, obj = capture.graph, holder.value
    names: set[str] = set()
    references: set[Hashable] = set()
    if holder is capture.root:
        names.add(_called(obj))
    for vertex, method in graph.of_type(types.MethodType):
        if method.__self__ is obj:
            references.add(vertex)
            names |= method_reads(_behind_forwarders(method.__func__))
    for vertex, function in graph.of_type(types.FunctionType):
        for name, value, binding in bindings(function) if graph.by_value(function) else ():
            if value is obj:
                # Functions share one cell, but each has its own reference to a global.
                references.add(("cell", binding) if type(binding) is int else (vertex, name))
                if ray_tune.is_wrapper(function) or is_forwarder(function):
                    names.add(_called(obj))
                else:
                    names |= reads_through(function.__code__, name)
    if len(references) != len(graph.holders(holder.vertex)):
        raise Escapes
    return names


def _called(obj: object) -> str:
    if call_method(obj) is None:
        raise Escapes
    return "__call__"


def _behind_forwarders(function: Any) -> Any:
    return next(layer for layer in layers(function) if not is_forwarder(layer))
