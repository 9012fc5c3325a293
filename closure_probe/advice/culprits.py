"""The few disjoint nodes that explain the weight, at the level where a user can act."""

from __future__ import annotations

from collections.abc import Sequence

from closure_probe import paths
from closure_probe.tree import FOLDED, Node

MOST_CULPRITS = 10

_SMALLEST_SHARE = 0.01
_FEW = 8
_NAMESPACES = ("function", "class")
_UNITS = ("tensor", "array", "module", "optimizer", "sparse", "column")


def find_culprits(roots: Sequence[Node]) -> tuple[Node, ...]:
    smallest = max(sum(root.bytes for root in roots) * _SMALLEST_SHARE, 1)
    culprits: list[Node] = []
    pending = [(root, True) for root in roots if root.bytes >= smallest]
    while pending:
        node, is_root = pending.pop()
        heavy = [c for c in node.children if c.bytes >= smallest and c.kind != FOLDED]
        if _is_explained_by(node, heavy, is_root):
            pending.extend((child, False) for child in heavy)
        else:
            culprits.append(_shared_dataset(node) or node)
    return tuple(sorted(culprits, key=lambda node: (-node.bytes, node.path))[:MOST_CULPRITS])


def _is_explained_by(node: Node, heavy: list[Node], is_root: bool) -> bool:
    """Whether the heavy children say more than the node itself."""
    if node.kind in _NAMESPACES or node.path == "self":
        return bool(heavy) and sum(child.bytes for child in heavy) >= node.bytes / 2
    if not heavy or sum(child.bytes for child in heavy[:_FEW]) < node.bytes * 0.9:
        return False
    if is_root:
        return True
    if node.kind == "container":
        return not _is_one_thing(node)
    if node.kind in ("frame", "table"):
        return heavy[0].bytes >= node.bytes * 0.75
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
