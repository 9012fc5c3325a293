"""The few disjoint nodes that explain the weight, at the level where a user can act."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from closure_probe import paths
from closure_probe.capture.naming.entries import Entry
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
_ARGUMENT_LISTS = (paths.variable("fn_args"), paths.variable("fn_constructor_args"))


def find_culprits(
    roots: Sequence[Node], entries: Mapping[int, Entry], *, is_live: bool = True
) -> tuple[Node, ...]:
    """The culprits in some trees, largest first.

    Args:
        entries: By a node's `id`, the entry that it was frozen from. A frame's column has none.
        is_live: Whether the entries are real objects, whose classes tell whose code they are.
    """
    smallest = max(sum(root.bytes for root in roots) * _SMALLEST_SHARE, 1)
    heavy = [entry for entry in entries.values() if entry.bytes >= smallest and is_live]
    search = _CulpritSearch(entries, smallest, heavy)
    found = [node for root in roots if root.bytes >= smallest for node in search.below(root)]
    return tuple(sorted(found, key=lambda node: (-node.bytes, node.path))[:MOST_CULPRITS])


class _CulpritSearch:
    def __init__(self, entries: Mapping[int, Entry], smallest: float, heavy: list[Entry]) -> None:
        self._entries, self._smallest = entries, smallest
        self._foreign = {entry for entry in heavy if not is_typed(entry)}
        """What a user would not type."""
        self._with_own_parts: set[Entry] = set()
        """The modules and datasets that have heavy attributes of the user's own."""
        for entry in heavy:
            holder = entry.parent
            if holder and entry not in self._foreign and _is_own_part(entry, holder):
                while holder and holder.kind in _OPENABLE:
                    self._with_own_parts.add(holder)
                    holder = holder.parent

    def below(self, root: Node) -> list[Node]:
        culprits, pending = [], [root]
        while pending:
            node = pending.pop()
            heavy = self._heavy_children(node)
            shared = None if node is root else self._shared_dataset(node)
            if shared is None and self._is_explained_by(node, heavy, is_root=node is root):
                pending += heavy
            elif shared and self._entries[id(shared)] in self._with_own_parts:
                pending.append(shared)
            elif own := self._users_variables_in(node):
                pending += own
            else:
                culprits.append(shared or node)
        return culprits

    def _heavy_children(self, node: Node) -> list[Node]:
        smallest = self._smallest
        if node.kind in ("frame", "table"):
            smallest = max(smallest, node.bytes / 10)
        heavy = (c for c in node.children if c.bytes >= smallest and c.kind != FOLDED)
        return [child for child in heavy if self._entries.get(id(child)) not in self._foreign]

    def _is_explained_by(self, node: Node, heavy: list[Node], *, is_root: bool) -> bool:
        """Whether the heavy children say more than the node itself."""
        if not heavy:
            return False
        entry = self._entries[id(node)]
        if node.kind in _NAMESPACES or entry.path == paths.SELF or entry in self._with_own_parts:
            return sum(child.bytes for child in heavy) >= node.bytes / 2
        if node.kind in ("frame", "table") and not is_root:
            return heavy[0].bytes >= node.bytes * 0.75
        if sum(child.bytes for child in heavy[:_FEW]) < node.bytes * 0.9:
            return False
        if is_root:
            return True
        if node.kind == "container":
            return not _is_one_thing(node, entry)
        return node.kind not in (*_UNITS, "loader", "dataset")

    def _users_variables_in(self, code: Node) -> list[Node]:
        """The user's own variables that make up a library's function, as behind a web app."""
        found, pending = [], list(code.children if code.kind in _NAMESPACES else ())
        for node in pending:
            entry = self._entries.get(id(node))
            if entry and node.bytes >= self._smallest:
                if entry.member.function and not entry.member.is_foreign:
                    found.append(node)
                else:
                    pending += node.children
        return found if sum(node.bytes for node in found) >= code.bytes * 0.9 else []

    def _shared_dataset(self, holder: Node) -> Node | None:
        """The data inside a loader that something else holds too, or None.

        The loader is not to blame for such data.
        """
        node = holder
        while node.kind in ("loader", "dataset") and node.children:
            node = node.children[0]
            if node.bytes < holder.bytes * 0.75 or id(node) not in self._entries:
                break
            inside = self._entries[id(holder)].path
            if any(not path.is_within(inside) for path in self._entries[id(node)].also_at):
                return node
        return None


def _is_own_part(entry: Entry, holder: Entry) -> bool:
    if holder.kind == "dataset":
        return is_users_module(type(holder.value).__module__)
    is_attribute = holder.kind == "module" and entry.bytes * 10 >= holder.bytes
    return is_attribute and any(entry.value is value for value in attributes(holder.value).values())


def _is_one_thing(container: Node, entry: Entry) -> bool:
    """Whether to blame a container whole, as a state dict or a pair of features and labels."""
    if not all(child.kind in ("tensor", "array") for child in container.children):
        return False
    if container.type_name != "dict":
        return entry.path not in _ARGUMENT_LISTS
    has_weights = any(str(child.path.key).endswith("weight") for child in entry.children)
    return len(container.children) > _FEW or has_weights
