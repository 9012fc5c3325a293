"""Turn a capture's live entries into frozen nodes. A long container's small items fold into one."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.shared_memory import Sharing, shared_bytes, when_offloaded
from closure_probe.capture.objects.describers.torch_objects import storages_of
from closure_probe.capture.objects.wrappers import is_class, is_code
from closure_probe.compat import torch_tensors
from closure_probe.compat.names import is_a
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


# The size of captured objects in memory: pympler's figure, plus the storage of tensors.


def memory_sizes(capture: Capture) -> dict[Entry, int]:
    """The memory of each entry and its children, with every object and storage counted once."""
    meter = _Meter({id(entry.value) for entry in capture.entries})
    sizes = {entry: meter.take(entry.value) for entry in capture.entries}
    for entry in reversed(capture.entries):
        if entry.parent is not None:
            sizes[entry.parent] += sizes[entry]
    return sizes


class _Meter:
    def __init__(self, named: set[int]) -> None:
        from pympler.asizeof import flatsize  # it imports NumPy, so only when asked for

        self._flatsize = flatsize
        self._seen = named
        self._storages: set[int] = set()

    def take(self, start: object) -> int:
        """The bytes of `start`, and of all below it that has no entry and is not yet counted."""
        total, pending = 0, [start]
        while pending:
            obj = pending.pop()
            total += self._size(obj)
            for held in _held(obj):
                if id(held) not in self._seen and not _is_program(held):
                    self._seen.add(id(held))
                    pending.append(held)
        return total

    def _size(self, obj: Any) -> int:
        cls = type(obj)
        if is_a(obj, "torch.Tensor"):
            return object.__sizeof__(obj) + sum(map(self._storage_size, storages_of(obj)))
        if is_a(obj, "numpy.ndarray"):
            return sys.getsizeof(obj)  # pympler would charge a view for its base's data
        if type(getattr(cls, "__sizeof__", None)) is types.FunctionType:
            return object.__sizeof__(obj)  # such a figure includes what is counted below
        try:
            return int(self._flatsize(obj, align=8))
        except Exception:  # pympler reads attributes, and the user's `__getattr__` may raise
            return object.__sizeof__(obj)

    def _storage_size(self, storage: Any) -> int:
        identity = torch_tensors.identity(storage)
        if identity in self._storages:
            return 0
        self._storages.add(identity)
        return int(storage.nbytes())


def _held(obj: Any) -> list[Any]:
    if _is_program(obj):
        return []
    held = gc.get_referents(obj)
    if issubclass(type(obj), dict):
        held.extend(dict.keys(obj))  # the collector skips keys that are all text
    elif is_a(obj, "numpy.ndarray"):
        held.append(obj.base)
        if obj.dtype == object:
            held.extend(obj.flat)
    elif is_a(obj, "torch.Tensor") and obj.is_leaf:
        held.append(obj.grad)
    return held


def _is_program(obj: object) -> bool:
    """Whether `obj` is a function, a class, a module or a frame.

    Those lead to everything in the process, and what code captures has entries of its own.
    """
    return is_code(obj) or is_class(obj) or type(obj) in (types.ModuleType, types.FrameType)
