"""`unpicklable`: locks, files, generators and the like. One cause is one finding."""

from __future__ import annotations

import collections
import io
import sys
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import to_act_on
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.wrappers import is_class, layers, name_of
from closure_probe.compat import torch_code
from closure_probe.compat.classes import is_a
from closure_probe.display import counted, shorten
from closure_probe.tree import Finding

_NATIVE_DATA = ("xgboost.core.DMatrix", "lightgbm.basic.Dataset")
_SCRIPTED = ("torch.jit.ScriptFunction", "torch.jit.ScriptModule")
_LOADER = "torch.utils.data.DataLoader"


def find(capture: Capture, situation: Situation) -> Iterator[Finding]:
    graph = capture.graph
    causes: dict[Entry, list[int]] = collections.defaultdict(list)
    submodules: dict[Entry, list[int]] = collections.defaultdict(list)
    for vertex in graph.failures:
        owner, obj = capture.owner(vertex), graph.objects[vertex]
        if vertex == graph.too_deep:
            fix = "Keep the items in a flat list, and link them by index."
            yield Finding("unpicklable", str(owner.path), _message(capture, owner, [vertex]), fix)
        elif _is_module(obj) and owner.vertex != vertex and to_act_on(owner) is owner:
            for holder in dict.fromkeys(map(capture.owner, graph.holders(vertex))):
                submodules[holder].append(vertex)
        else:
            causes[to_act_on(owner)].append(vertex)
    for entry, vertices in causes.items():
        fix = _fix(entry, graph.objects[vertices[0]], situation)
        yield Finding("unpicklable", str(entry.path), _message(capture, entry, vertices), fix)
    for function, vertices in submodules.items():
        if not _is_compiled(function.value):
            yield _submodule(function, [graph.objects[v] for v in vertices], situation)
        elif function not in causes:
            fix = _fix(function, None, situation)
            yield Finding(
                "unpicklable", str(function.path), _message(capture, function, vertices), fix
            )


def _message(capture: Capture, entry: Entry, vertices: list[int]) -> str:
    owner, reason = capture.owner(vertices[0]), capture.graph.failures[vertices[0]]
    reason = shorten(reason, 200)
    if entry.vertex == vertices[0]:
        return f"It cannot be pickled: {reason}"
    part = f"a {type(capture.graph.objects[vertices[0]]).__name__}"
    if owner is not entry and owner.path.is_within(entry.path):
        part += f" at {shorten(str(owner.path.relative_to(entry.path)), 80)}"
    more = f", and {counted(len(vertices) - 1, 'other such part')}" if len(vertices) > 1 else ""
    return f"It holds {part}, which cannot be pickled ({reason}){more}."


def _submodule(function: Entry, modules: list[Any], situation: Situation) -> Finding:
    """Cloudpickle sends along each submodule whose name a function's code spells."""
    name = max((module.__name__ for module in modules), key=len)
    user = name_of(layers(function.value)[-1])
    return Finding(
        "unpicklable",
        name,
        f"{user} uses it through the global {package_of(name)}, and it cannot be pickled.",
        f"Put `import {package_of(name)}` at the top of {user}'s body."
        + f" Or {situation.passing('repair=True')}." * (situation.left_by_repair is not None),
    )


def _fix(entry: Entry, failed: object, situation: Situation) -> str:
    if situation.route.pickler != "ray" and (
        is_class(failed) or type(failed) is types.FunctionType
    ):
        name = str(entry.path) if name_of(failed) == "lambda" else name_of(failed)
        return f"Define {name} at the top level of a module, with def or class."
    return situation.with_switches(_by_hand(entry, failed, situation.there), entry)


def _by_hand(entry: Entry, failed: object, there: str) -> str:
    obj, path = entry.value, entry.path
    if _is_module(obj):
        parent, _, name = obj.__name__.rpartition(".")
        statement = f"from {parent} import {name}" if parent else f"import {name}"
        return f"Import it {there}: `{statement}{f' as {path}' * (str(path) != name)}`."
    if _is_compiled(obj):
        return f"Keep the original function, and call torch.compile on it {there}."
    if any(is_a(obj, name) for name in _SCRIPTED):
        return f"Keep the original of {path}, and call torch.jit.script on it {there}."
    if is_a(obj, _LOADER) and failed is vars(obj).get(torch_code.LOADERS_ITERATOR):
        return f"Make {path} with persistent_workers=False, or make it {there}."
    if any(is_a(obj, name) for name in _NATIVE_DATA):
        kind = type(obj).__name__
        return f"Keep the arrays that {path} is made from, and build the {kind} {there}."
    if type(obj) is types.GeneratorType:
        return f"Keep a list at {path}, or make the generator {there}."
    if issubclass(type(obj), io.IOBase) and not any(obj is each for each in _streams()):
        return f"Keep the file's name at {path}, and open it {there} when it is first needed."
    if entry.parent is None:
        return f"Send what {path} is made from, and create it {there}."
    return f"Set {path} to None before submitting, and create it {there}."


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), types.ModuleType)


def _is_compiled(obj: object) -> bool:
    return type(obj) is types.FunctionType and torch_code.compiled_parts(obj) is not None


def _streams() -> tuple[object, ...]:
    return sys.stdin, sys.stdout, sys.stderr
