"""`unregistered-module`: modules in a plain list or dict, which their owner does not know."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.ownership import is_inherited
from closure_probe.capture.objects.members import columns_of
from closure_probe.compat.classes import is_a
from closure_probe.compat.torch_tensors import registered, tensors_below
from closure_probe.display import counted
from closure_probe.paths import Path
from closure_probe.tree import Finding

_MOST_ITEMS, _DEEPEST = 1000, 3


def find(capture: Capture, situation: Situation) -> Iterator[Finding]:
    owners, known = capture.of_kind("module"), set[int]()
    for owner in owners:
        for entry in owner.children:
            is_own = entry.kind == "container" and not is_inherited(
                type(owner.value), entry.path.key
            )
            if is_own and _modules_in(entry.value):
                known = known or {
                    id(m) for owner in owners for m in registered(owner.value, "modules")
                }
                above = {id(holder.value) for holder in owner.lineage()}
                if found := finding(entry.path, entry.value, missed_in(entry.value, known | above)):
                    yield found


def missed_in(container: object, known: Container[int]) -> list[Any]:
    """The modules in a plain container that have state and are not `known`.

    A plain list is also the usual way to point at modules that are registered elsewhere. And a
    dict that has numbers, texts or tensors beside its modules is a checkpoint.
    """
    if issubclass(type(container), dict) and any(map(_is_record, _items(container))):
        return []
    held = _modules_in(container)
    return [module for module in held if id(module) not in known and _has_state(module)]


def finding(path: Path, container: object, missed: list[Any]) -> Finding | None:
    if not missed:
        return None
    return Finding(
        "unregistered-module",
        str(path),
        f"It is a plain {type(container).__name__}, so .to(), state_dict() and the optimizer miss "
        f"its {counted(len(missed), 'module')}.",
        f"Make {path} an nn.{'ModuleDict' if issubclass(type(container), dict) else 'ModuleList'}.",
    )


def _modules_in(container: Any) -> list[Any]:
    """The modules among the first items at each of the top few levels of a plain container."""
    level = [container]
    found: list[Any] = []
    for _ in range(_DEEPEST):
        level = list(itertools.islice(itertools.chain(*map(_items, level)), _MOST_ITEMS))
        found += (item for item in level if is_a(item, "torch.nn.Module"))
    return found


def _items(obj: Any) -> Iterable[Any]:
    columns = () if is_a(obj, "torch.nn.Module") else columns_of(obj)
    return list(itertools.islice(columns[-1], _MOST_ITEMS)) if columns else ()


def _is_record(value: Any) -> bool:
    is_state = issubclass(type(value), dict) and not _modules_in(value)
    kinds = ("torch.Tensor", "torch.optim.Optimizer")
    return is_state or type(value) in (int, float, str) or any(is_a(value, kind) for kind in kinds)


def _has_state(module: Any) -> bool:
    return bool(tensors_below(module, "parameters") or tensors_below(module, "buffers"))
