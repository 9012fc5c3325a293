"""Turn a capture's live entries into frozen nodes. A long container's small items fold into one."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.shared_memory import Sharing, shared_bytes, when_offloaded
from closure_probe.tree import FOLDED, Node

MOST_CHILDREN = 256

_SMALLEST_OF_MANY = 1024
_MOST_SMALL_PARTS = 500  # in one tree


def freeze(
    capture: Capture,
    memory: Mapping[Entry, int] | None = None,
    extra: Sequence[Node] = (),
    sharing: Sharing = when_offloaded,
) -> tuple[Node, dict[int, Entry]]:
    """The frozen tree of a capture, and by each node's `id` the entry that it was made from.

    `memory` gives each entry's size in memory, and `extra` adds children to the root.
    """
    shown, parts_of, small_parts = [capture.root], {}, _MOST_SMALL_PARTS
    texts: dict[Entry | None, str] = {}
    for entry in shown:
        # Spelling each path from its root would take quadratic time in a deep chain.
        is_variable, step = entry.member.path.root, entry.member.path
        texts[entry] = str(entry.path) if is_variable else step.spelled_from(texts[entry.parent])
        entry.children.sort(key=lambda child: -child.bytes)
        shown.extend(_listed(entry))
        if entry.description.shares is not None:
            parts_of[entry] = _parts(entry, with_small=small_parts > 0)
            small_parts -= len(parts_of[entry])

    nodes: dict[Entry, Node] = {}
    shared = shared_bytes(capture, sharing)
    for entry in reversed(shown):
        children = [nodes[child] for child in _listed(entry)]
        retained = capture.retained_bytes(entry)
        if parts := _with_sharing(parts_of.get(entry, []), shared[entry]):
            children = sorted(children + parts, key=lambda child: -child.bytes)
        if entry is capture.root:
            children += extra
        children += _folded(capture, entry, memory)
        also_at = entry.also_at
        nodes[entry] = Node(
            path=texts[entry],
            type_name=entry.description.type_name or type(entry.value).__name__,
            kind=entry.kind,
            bytes=entry.bytes,
            own_bytes=entry.own_bytes - sum(part.bytes for part in parts),
            retained_bytes=retained,
            summary=entry.description.summary,
            also_at=tuple(map(str, also_at)),
            memory_bytes=None if memory is None else memory[entry],
            children=tuple(children),
            shared_bytes=shared[entry],
            cycles_at=tuple(str(path) for path in also_at if path.is_within(entry.path)),
        )
    return nodes[capture.root], {id(node): entry for entry, node in nodes.items()}


def _listed(entry: Entry) -> list[Entry]:
    """The children that get nodes of their own.

    The small items of a long container do not: they say nothing, and their keys are likely data.
    """
    first = entry.children[:MOST_CHILDREN]
    if entry.folded_bytes or len(entry.children) > MOST_CHILDREN:
        return [child for child in first if child.bytes >= _SMALLEST_OF_MANY]
    return first


def _parts(entry: Entry, *, with_small: bool) -> list[Node]:
    """Divide an entry's own bytes among parts that are no objects, such as a frame's columns."""
    first = itertools.islice(entry.description.shares or (), MOST_CHILDREN)
    smallest = 0 if with_small else _SMALLEST_OF_MANY
    shares = list(itertools.takewhile(lambda share: share.weight >= smallest, first))
    scale = min(1.0, entry.own_bytes / max(sum(share.weight for share in shares), 1))
    parts = []
    for share in shares:
        size = int(share.weight * scale)
        path = str(entry.path / share.path)
        parts.append(Node(path, share.type_name, share.kind, size, size, size, share.summary))
    return parts


def _with_sharing(parts: list[Node], shared: int) -> list[Node]:
    """Divide a frame's shared bytes among its columns, other than those of Python objects."""
    plain = [part for part in parts if not part.summary.startswith("object")]
    share = min(1.0, shared / max(sum(part.bytes for part in plain), 1))
    amounts = {part.path: int(part.bytes * share) for part in plain}
    return [dataclasses.replace(part, shared_bytes=amounts.get(part.path, 0)) for part in parts]


def _folded(capture: Capture, entry: Entry, memory: Mapping[Entry, int] | None) -> list[Node]:
    """The one node that stands for an entry's unlisted and unsampled items, if it has any."""
    hidden = entry.children[len(_listed(entry)) :]
    size = entry.folded_bytes + sum(child.bytes for child in hidden)
    if not size:
        return []
    retained = entry.folded_bytes - entry.folded_shared_bytes
    retained += sum(map(capture.retained_bytes, hidden))
    in_memory = None if memory is None else sum(memory[child] for child in hidden)
    path = str(entry.path / paths.OTHER_ITEMS)
    return [Node(path, "...", FOLDED, size, size, retained, "the smaller items", (), in_memory)]
