"""The few disjoint changes that explain how one tree became another."""

from __future__ import annotations

import re
from dataclasses import dataclass

from closure_probe.tree import Measurement, Node

_SMALLEST_BYTES = 64  # pickle's own framing and references move by less
_FEW = 8
_UNITS = ("tensor", "array")
_FUNCTION_IN_PATH = re.compile(r"^((?:list\(|getattr\()*)[\w<>]+:")


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    older_bytes: int | None
    """None where the older report has nothing at this path."""
    newer_bytes: int | None

    @property
    def delta_bytes(self) -> int:
        return (self.newer_bytes or 0) - (self.older_bytes or 0)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two measurements and what changed between them. Renderers take this."""

    older: Measurement
    newer: Measurement
    changes: tuple[Change, ...]
    """Disjoint, from the largest growth to the largest saving."""

    @property
    def delta_bytes(self) -> int:
        return self.newer.total_bytes - self.older.total_bytes


def changes_between(older: Measurement, newer: Measurement) -> tuple[Change, ...]:
    changes = _changes(older.root, newer.root) + _changes(older.param_space, newer.param_space)
    if older.stored and newer.stored:  # a report may have been made without looking at it
        changes += _changes(older.stored, newer.stored)
    smallest = sum(abs(change.delta_bytes) for change in changes) // 1000
    notable = (change for change in changes if abs(change.delta_bytes) >= smallest)
    return tuple(sorted(notable, key=lambda change: (-change.delta_bytes, change.path)))


def _changes(older_root: Node | None, newer_root: Node | None) -> list[Change]:
    """The changes between two trees.

    Children are compared before their parents, so that a parent can take the place of too many
    small changes.
    """
    pairs = [(older_root, newer_root, 0)]
    for position, (older, newer, _) in enumerate(pairs):
        if older and newer and older.children:
            pairs += ((*pair, position) for pair in _paired_children(older, newer))

    below: list[list[Change]] = [[] for _ in pairs]
    for position in range(len(pairs) - 1, 0, -1):
        older, newer, parent = pairs[position]
        below[parent] += _explanation(older, newer, below[position], is_root=False)
    return _explanation(older_root, newer_root, below[0], is_root=True)


def _paired_children(older: Node, newer: Node) -> list[tuple[Node | None, Node | None]]:
    """Pair children by path. `load:cache` also pairs with `fetch:cache`: a function was renamed."""
    before, after = ({child.path: child for child in node.children} for node in (older, newer))
    gone = {_without_function(path): path for path in before if path not in after}
    pairs: list[tuple[Node | None, Node | None]] = []
    for path, child in after.items():
        older_path = path if path in before else gone.pop(_without_function(path), path)
        pairs.append((before.pop(older_path, None), child))
    return [*pairs, *((child, None) for child in before.values())]


def _without_function(path: str) -> str:
    return _FUNCTION_IN_PATH.sub(r"\1", path)


def _explanation(
    older: Node | None, newer: Node | None, below: list[Change], *, is_root: bool
) -> list[Change]:
    """The changes `below` a node if they explain its change well, or else the node's own change."""
    if (node := newer or older) is None:
        return []
    whole = Change(node.path, older.bytes if older else None, newer.bytes if newer else None)
    sizes = sorted((abs(change.delta_bytes) for change in below), reverse=True)
    unexplained = abs(whole.delta_bytes - sum(change.delta_bytes for change in below))
    if below and (is_root or node.path == "self") and unexplained <= sum(sizes):
        return below
    if below and node.kind not in _UNITS and sum(sizes[:_FEW]) >= (sum(sizes) + unexplained) * 0.9:
        return below
    return [whole] if abs(whole.delta_bytes) >= _SMALLEST_BYTES else []
