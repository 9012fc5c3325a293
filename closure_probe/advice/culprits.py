"""The few disjoint nodes that explain the weight, at the level where a user can act."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_typed
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.members import attributes
from closure_probe.tree import FOLDED, Node

MOST_CULPRITS = 10

_SMALLEST_SHARE = 0.01
_FEW = 8
_NAMESPACES = ("function", "class")
_UNITS = ("tensor", "array", "module", "optimizer", "sparse", "column", "model", "tokenizer")
_OPENABLE = ("module", "dataset", "loader")


@dataclass(frozen=True)
class Reach:
    """Where the user can act, by path, as far as a node alone does not say."""

    foreign: Container[str] = ()
    """What they would not type."""
    own_parts: Container[str] = ()
    """The modules and datasets that have heavy attributes of the user's own."""


def reach_in(captures: Iterable[Capture]) -> Reach:
    foreign, own_parts = set[str](), set[str]()
    for capture in captures:
        smallest = capture.root.bytes * _SMALLEST_SHARE
        for entry in (each for each in capture.entries if each.bytes >= smallest):
            if not is_typed(entry):
                foreign.add(entry.path)
            elif entry.parent and _is_own_part(entry, entry.parent):
                holders = itertools.takewhile(lambda e: e.kind in _OPENABLE, entry.parent.lineage())
                own_parts.update(holder.path for holder in holders)
    return Reach(foreign, own_parts)


def _is_own_part(entry: Entry, holder: Entry) -> bool:
    if holder.kind == "dataset":
        return is_users_module(type(holder.value).__module__)
    is_attribute = holder.kind == "module" and entry.bytes * 10 >= holder.bytes
    return is_attribute and any(entry.value is each for each in attributes(holder.value).values())


def find_culprits(roots: Sequence[Node], reach: Reach | None = None) -> tuple[Node, ...]:
    smallest, reach = max(sum(root.bytes for root in roots) * _SMALLEST_SHARE, 1), reach or Reach()
    culprits: list[Node] = []
    pending = [(root, True) for root in roots if root.bytes >= smallest]
    while pending:
        node, is_root = pending.pop()
        heavy = [c for c in node.children if c.bytes >= smallest and c.kind != FOLDED]
        heavy = [child for child in heavy if child.path not in reach.foreign]
        if node.kind in ("frame", "table"):
            heavy = [column for column in heavy if column.bytes * 10 >= node.bytes]
        shared = None if is_root else _shared_dataset(node)
        if shared is None and _is_explained_by(node, heavy, is_root, reach):
            pending.extend((child, False) for child in heavy)
        elif shared and shared.path in reach.own_parts:
            pending.append((shared, False))
        else:
            culprits.append(shared or node)
    return tuple(sorted(culprits, key=lambda node: (-node.bytes, node.path))[:MOST_CULPRITS])


def _is_explained_by(node: Node, heavy: list[Node], is_root: bool, reach: Reach) -> bool:
    """Whether the heavy children say more than the node itself."""
    if node.kind in _NAMESPACES or node.path == "self" or node.path in reach.own_parts:
        return bool(heavy) and sum(child.bytes for child in heavy) >= node.bytes / 2
    if node.kind in ("frame", "table") and heavy and not is_root:
        return heavy[0].bytes >= node.bytes * 0.75
    if not heavy or sum(child.bytes for child in heavy[:_FEW]) < node.bytes * 0.9:
        return False
    if is_root:
        return True
    if node.kind == "container":
        return not _is_one_thing(node)
    return node.kind not in (*_UNITS, "loader", "dataset")


def _is_one_thing(container: Node) -> bool:
    """Whether it is a state dict, or features with their labels. A few named arrays are not."""
    children = container.children
    if not all(child.kind in ("tensor", "array") for child in children):
        return False
    if container.type_name != "dict":
        return container.path not in ("fn_args", "fn_constructor_args")
    return len(children) > _FEW or any(child.path.endswith("weight']") for child in children)


def _shared_dataset(holder: Node) -> Node | None:
    """The data inside a loader that something else holds too, or None.

    The loader is not to blame for such data.
    """
    node = holder
    while node.kind in ("loader", "dataset") and node.children:
        node = node.children[0]
        if node.bytes < holder.bytes * 0.75:
            break
        if any(not paths.is_within(path, holder.path) for path in node.also_at):
            return node
    return None
