"""`unregistered-module`: modules in a plain list or dict, which their owner does not know."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import Any

from closure_probe.capture.describers.description import counted
from closure_probe.capture.entries import Capture
from closure_probe.compat.classes import is_a
from closure_probe.tree import Finding


def find(capture: Capture) -> Iterator[Finding]:
    for owner in capture.of_kind("module"):
        for entry in owner.children:
            if entry.kind == "container" and _modules_in(entry.value):
                holders = (above.value for above in owner.lineage() if above.kind == "module")
                known = {id(module) for holder in holders for module in holder.modules()}
                if found := finding(entry.path, entry.value, missed_in(entry.value, known)):
                    yield found


def missed_in(container: object, known: Container[int]) -> list[Any]:
    """The modules in a plain container that have state and are not `known`.

    A plain list is also the usual way to point at modules that are registered elsewhere.
    """
    held = [] if is_a(container, "torch.nn.Module") else _modules_in(container)
    return [module for module in held if id(module) not in known and _has_state(module)]


def finding(path: str, container: object, missed: list[Any]) -> Finding | None:
    if not missed:
        return None
    return Finding(
        "unregistered-module",
        path,
        f"It is a plain {type(container).__name__}, so .to(), state_dict() and the optimizer miss "
        f"its {counted(len(missed), 'module')}.",
        f"Make {path} an nn.{'ModuleDict' if issubclass(type(container), dict) else 'ModuleList'}.",
    )


def _modules_in(container: Any, depth: int = 3) -> list[Any]:
    if is_a(container, "torch.nn.Module"):
        return [container]
    base = next((b for b in (dict, list, tuple, set) if issubclass(type(container), b)), None)
    if base is None or not depth:
        return []
    items = dict.values(container) if base is dict else base.__iter__(container)
    first = itertools.islice(items, 1000)
    return [module for item in first for module in _modules_in(item, depth - 1)]


def _has_state(module: Any) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None
