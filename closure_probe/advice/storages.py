"""`oversized-view` and `duplicate-storage`: every tensor is pickled with its whole storage."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from closure_probe.advice import rnn_weights
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.capture.objects.describers.torch_objects import data_bytes, is_dense, storages_of
from closure_probe.capture.objects.members import columns_of
from closure_probe.compat import torch_tensors
from closure_probe.sizes import format_size

_LISTED_SINGLY = 2


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
    rnn_owned = {id(w) for rnn in rnn_weights.rnns(capture) for w in rnn_weights.weights(rnn.value)}
    waste: dict[Entry, int] = {}
    sharers = collections.defaultdict(list)
    for entry in capture.of_kind("tensor"):
        tensor = entry.value
        if id(tensor) in rnn_owned or not is_dense(tensor) or last_typed(entry) is not entry:
            continue
        for storage in storages_of(tensor):
            size = storage.nbytes()
            if not 0 < size <= entry.own_bytes:
                continue  # the tensor's class pickles it some other way
            if data_bytes(tensor) * 2 <= size:
                waste[entry] = size - data_bytes(tensor)
            else:
                sharers[torch_tensors.identity(storage)].append(entry)

    heavy = heavy_bytes(capture)
    for entry, views, saved in grouped(waste, heavy):
        yield _oversized(entry, views, saved)

    originals: dict[Entry, Entry] = {}
    for entries in sharers.values():
        original = min(entries, key=lambda e: e.parent is None or e.parent.kind != "module")
        originals.update({entry: original for entry in entries if entry is not original})
    for entry, copies, saved in grouped({copy: copy.bytes for copy in originals}, heavy):
        yield duplicate(entry, copies, originals[copies[0]], saved, situation.there)


def grouped(savings: dict[Entry, int], heavy: int) -> Iterator[tuple[Entry, list[Entry], int]]:
    """Yield each heavy saving with the entry to report it on and the tensors behind it.

    Tensors in one container make one finding, on the container.
    """
    groups = collections.defaultdict(list)
    for entry in savings:
        holder = entry
        while holder.parent is not None and holder.parent.kind == "container":
            holder = holder.parent
        groups[holder].append(entry)
    for holder, entries in groups.items():
        parts = [(e, [e]) for e in entries] if len(entries) <= _LISTED_SINGLY else []
        for entry, members in parts or [(_common_ancestor(entries, holder), entries)]:
            if (saved := sum(savings[member] for member in members)) >= heavy:
                yield entry, members, saved


def _common_ancestor(entries: list[Entry], holder: Entry) -> Entry:
    parents = {entry.parent for entry in entries}
    return (parents.pop() if len(parents) == 1 else None) or holder


def _oversized(entry: Entry, views: list[Entry], saved: int) -> Tip:
    own = sum(data_bytes(view.value) for view in views)
    sizes = f"{format_size(own)}, but {format_size(own + saved)} of storage is pickled"
    if entry.kind == "tensor":
        message = f"This view holds {sizes} with it."
        fix = f"Store {entry.path}.clone() in its place."
    else:
        message = f"Its {len(views):,} views hold {sizes} with them."
        fix = f"Call .clone() on each tensor as you put it in {entry.path}."
    return Tip("oversized-view", entry, message, fix, saved)


def duplicate(entry: Entry, copies: list[Entry], original: Entry, saved: int, there: str) -> Tip:
    """The finding on `entry`, which is the one of the `copies`, or else their container."""
    drop = f"Set {entry.path} to None before submitting, and derive it"
    if entry not in copies and not _holds_only(entry, copies):
        drop = (
            f"Take each such {original.kind} out of {entry.path} before submitting, and derive it"
        )
    return Tip(
        "duplicate-storage",
        entry,
        f"It shares storage with {original.path}, and pickle writes that again for each "
        f"{original.kind}.",
        f"{drop} {there}; copy it there if it is meant as a snapshot.",
        saved,
        [original],
    )


def _holds_only(container: Entry, copies: list[Entry]) -> bool:
    known, columns = {id(copy.value) for copy in copies}, columns_of(container.value)
    return bool(columns) and known.issuperset(map(id, columns[-1]))
