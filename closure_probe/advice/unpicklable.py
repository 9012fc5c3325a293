"""`unpicklable`: locks, files, generators and the like. One cause is one finding."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.advice import by_hand
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import to_act_on
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.wrappers import layers, name_of
from closure_probe.display import counted, shorten
from closure_probe.tree import Finding


def find(capture: Capture, situation: Situation) -> Iterator[Tip | Finding]:
    graph = capture.graph
    causes: dict[Entry, list[int]] = collections.defaultdict(list)
    submodules: dict[Entry, list[int]] = collections.defaultdict(list)
    for vertex in graph.failures:
        owner, obj = capture.owner(vertex), graph.objects[vertex]
        if vertex == graph.too_deep:
            fix = "Keep the items in a flat list, and link them by index."
            yield Tip("unpicklable", owner, _message(capture, owner, [vertex]), fix)
        elif _is_module(obj) and owner.vertex != vertex and to_act_on(owner) is owner:
            for holder in dict.fromkeys(map(capture.owner, graph.holders(vertex))):
                submodules[holder].append(vertex)
        else:
            causes[to_act_on(owner)].append(vertex)
    for function, vertices in submodules.items():
        is_own = is_users_module(getattr(layers(function.value)[-1], "__module__", None))
        if is_own and not by_hand.is_compiled(function.value):
            yield _submodule(function, [graph.objects[v] for v in vertices], situation)
        else:
            causes.setdefault(to_act_on(function), vertices)
    for entry, vertices in causes.items():
        part, failed = capture.owner(vertices[0]), graph.objects[vertices[0]]
        fix = by_hand.fix_for(entry, part, failed, situation)
        yield Tip("unpicklable", entry, _message(capture, entry, vertices), fix)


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
    repair = situation.passing(situation.switch("repair"))
    offer = "" if situation.left_by_repair is None else f" Or {repair}."
    return Finding(
        "unpicklable",
        name,
        f"{user} uses it through the global {package_of(name)}, and it cannot be pickled.",
        f"Put `import {package_of(name)}` at the top of {user}'s body."
        + (offer if situation.route.can_enclose else situation.portable_offer(function)),
    )


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), types.ModuleType)
