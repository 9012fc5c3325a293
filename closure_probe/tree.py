"""The frozen data of a report. Nothing here refers to a live object."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

FOLDED = "folded"
"""The kind of the one child that stands for all the small items of a long container."""

STORED = "stored"
"""The kind of the root of `stored`, and of a parameter's empty node in the code's tree."""


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One captured object, under its shortest path."""

    path: str
    type_name: str
    kind: str
    """What it is to the user: tensor, module, loader, dataset, array, frame, function..."""
    bytes: int
    """Its part of the pickle: `own_bytes` plus the `bytes` of its children."""
    own_bytes: int
    retained_bytes: int
    """What the pickle would lose if the reference at `path` went, give or take pickle's framing."""
    summary: str = ""
    """A few words on it, such as a tensor's shape and dtype."""
    also_at: tuple[str, ...] = ()
    memory_bytes: int | None = None
    """Its size in memory, children included, where `measure` was asked for it."""
    children: tuple[Node, ...] = field(default=(), repr=False)
    """Largest first, with the folded small items last."""
    shared_bytes: int = 0
    """The part of `bytes` that workers on a node share, if it is stored or offloaded."""
    cycles_at: tuple[str, ...] = ()
    """The paths in `also_at` that lead back to this object through its own parts."""

    @property
    def other_holders(self) -> list[str]:
        """The paths in `also_at` that would still hold this object if the one at `path` went."""
        return [path for path in self.also_at if path not in self.cycles_at]

    def walk(self) -> Iterator[Node]:
        """Yield this node and all below it, each before its children."""
        return (node for _, node in self.walk_with_depth())

    def walk_with_depth(self) -> Iterator[tuple[int, Node]]:
        pending = [(0, self)]
        while pending:
            depth, node = pending.pop()
            yield depth, node
            pending.extend((depth + 1, child) for child in reversed(node.children))

    # A tree can be deeper than the recursion limit, so it is compared and pickled as flat rows.

    def _rows(self) -> list[tuple[Any, ...]]:
        names = [f.name for f in fields(self) if f.name != "children"]
        return [(*(getattr(n, name) for name in names), len(n.children)) for n in self.walk()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self._rows() == other._rows()

    def __hash__(self) -> int:
        return hash((self.path, self.bytes))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_rows, (self._rows(),)


def _from_rows(rows: list[tuple[Any, ...]]) -> Node:
    built: list[Node] = []
    names = [f.name for f in fields(Node) if f.name != "children"]
    for *values, child_count in reversed(rows):
        children = tuple(built.pop() for _ in range(child_count))
        # An earlier release's rows are shorter.
        built.append(Node(**dict(zip(names, values, strict=False)), children=children))
    return built[0]


@dataclass(frozen=True, slots=True)
class Finding:
    """Something to change, where it is, and what changing it would save."""

    code: str
    path: str
    message: str
    fix: str
    saves_bytes: int = 0

    @property
    def is_choice(self) -> bool:
        """Whether this is an optional remedy with a price, and not the fix for a mistake."""
        return self.code.startswith("consider-")


@dataclass(frozen=True, slots=True)
class Wording:
    """The sentences of a report that depend on how its code goes to a cluster."""

    context: str
    """One sentence under the headline. `{limit}` in it stands for Ray's limit."""
    remedy: str
    """The advice for code that is over its budget."""
    maps: bool | None = None
    """Whether its workers would map what is offloaded. Earlier releases did not record that."""
    unshared: str = ""
    """Why workers do not share some of the culprits."""


@dataclass(frozen=True, repr=False)
class Measurement:
    """Everything that is known about one trainable. Renderers take this."""

    name: str
    root: Node
    culprits: tuple[Node, ...] = ()
    """The few disjoint nodes that explain the weight, largest first."""
    findings: tuple[Finding, ...] = ()
    param_space: Node | None = None
    """A tree of its own, outside `total_bytes`."""
    limit_bytes: int = 10**8
    """The size from which Ray refuses an actor."""
    budget_bytes: int | None = None
    """The budget in force, where the report comes from a check."""
    subject: str = "trainable"
    """What was measured: trainable, task, actor, training loop, map function, file..."""
    wording: Wording | None = None
    """The wording of the route by which the code was submitted, if it was."""
    rebuilt: tuple[str, ...] = ()
    """The paths of what `repair` makes anew in the worker, and the modules that it sends along."""
    left_behind: tuple[str, ...] = ()
    """The paths at which the worker has a placeholder."""
    notes: tuple[str, ...] = ()
    """How rebuilt objects differ by design, and why advice that might be expected is missing."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Only in stored reports, where it pairs the starts of paths with their spelling in 0.1.0."""
    stored: Node | None = None
    """A tree of its own for what Ray stores by itself: parameters, and captured references."""
    stored_culprits: tuple[Node, ...] = ()
    """The few disjoint nodes that explain the weight of `stored`, largest first."""
    share_saves_bytes: int = 0
    """What each worker copies, and would share under `share=True`."""
    remaining_bytes: int | None = None
    """About what `total_bytes` would be after all fixes. None if no fix changes the pickle."""
    accepted_bytes: int | None = None
    """The most that Ray takes in every run by this route, or None if it sets no limit."""

    @property
    def total_bytes(self) -> int:
        """The length of the pickle that Ray would make."""
        return self.root.bytes

    @property
    def stored_bytes(self) -> int:
        """The size of `stored`, which is outside `total_bytes`."""
        return self.stored.bytes if self.stored else 0

    def paths_with(self, code: str) -> list[str]:
        """The paths of the findings that have that code."""
        return [finding.path for finding in self.findings if finding.code == code]
