"""Findings on tensors, arrays and tables whose pickle is larger than their data needs."""

from __future__ import annotations

import collections
import numbers
import sys
from collections.abc import Iterator

from closure_probe.advice import models
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip, heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.capture.objects import arrays
from closure_probe.capture.objects.describers.torch_objects import data_bytes, is_dense, storages_of
from closure_probe.capture.objects.members import columns_of
from closure_probe.compat import torch_tensors
from closure_probe.compat.names import is_a
from closure_probe.display import counted
from closure_probe.sizes import format_size

# `oversized-view` and `duplicate-storage`: every tensor is pickled with its whole storage.

_LISTED_SINGLY = 2


def tensor_views(capture: Capture, situation: Situation) -> Iterator[Tip]:
    rnn_owned = {id(w) for rnn in models.rnns(capture) for w in models.rnn_weights(rnn.value)}
    waste: dict[Entry, int] = {}
    sharers = collections.defaultdict(list)
    for entry in capture.of_kind("tensor"):
        tensor = entry.value
        if id(tensor) in rnn_owned or not is_dense(tensor):
            continue
        for storage in storages_of(tensor):
            size = storage.nbytes()
            if not 0 < size <= entry.own_bytes:
                continue  # the tensor's class pickles it some other way
            if data_bytes(tensor) * 2 <= size:
                waste[entry] = size - data_bytes(tensor)
            elif last_typed(entry) is entry:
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

    Tensors in one container make one finding, on the container. Those that are too light alone, or
    are inside a library's objects, make one together, on whatever holds them all.
    """
    groups: dict[Entry, list[Entry]] = collections.defaultdict(list)
    scattered: list[Entry] = []
    for entry in savings:
        holder = entry
        while holder.parent is not None and holder.parent.kind == "container":
            holder = holder.parent
        (groups[holder] if last_typed(entry) is entry else scattered).append(entry)
    for holder, entries in groups.items():
        parts = [(e, [e]) for e in entries] if len(entries) <= _LISTED_SINGLY else []
        for entry, members in parts or [(_common_ancestor(entries, holder), entries)]:
            if (saved := sum(savings[member] for member in members)) >= heavy:
                yield entry, members, saved
            else:
                scattered += members
    saved = sum(savings[entry] for entry in scattered)
    if len(scattered) > _LISTED_SINGLY and saved >= heavy:
        above = set.intersection(*(set(entry.lineage()) for entry in scattered))
        nearest = next(entry for entry in scattered[0].lineage() if entry in above)
        yield last_typed(nearest), scattered, saved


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


# `expanded-view` and, for NumPy, `duplicate-storage`: pickle writes all that an array shows.


def array_views(capture: Capture, situation: Situation) -> Iterator[Tip]:
    heavy, there = heavy_bytes(capture), situation.there
    held = [e for e in capture.of_kind("array") if is_a(e.value, "numpy.ndarray") and e.value.size]
    held = [entry for entry in held if not entry.value.dtype.hasobject]
    bases = _bases([entry for entry in held if not arrays.is_expanded(entry.value)])
    for entry in held:
        if entry.bytes >= heavy and arrays.is_expanded(entry.value) and last_typed(entry) is entry:
            start, end = arrays.extent(entry.value)
            yield Tip(
                "expanded-view",
                entry,
                f"It shows {format_size(end - start)} of memory over and over, and pickle writes "
                "all that it shows.",
                f"Keep the array that {entry.path} is a view of, and make the view {there}.",
                max(entry.bytes - (end - start), 0),
            )
    slices = {entry: entry.bytes for entry in bases if last_typed(entry) is entry}
    for entry, parts, saved in grouped(slices, heavy):
        yield duplicate(entry, parts, last_typed(bases[parts[0]]), saved, there)


def _bases(entries: list[Entry]) -> dict[Entry, Entry]:
    """Map each array whose memory lies inside a contiguous array to that larger array."""
    extents = {entry: arrays.extent(entry.value) for entry in entries}
    bases: dict[Entry, Entry] = {}
    base = None
    for entry in sorted(entries, key=lambda e: (extents[e][0], -e.value.nbytes)):
        if base is not None and extents[entry][1] <= extents[base][1]:
            bases[entry] = base
        elif entry.value.flags.forc:
            base = entry
    return bases


# `whole-table`: a selection of a Hugging Face dataset, which carries the table that it is from.


def whole_tables(capture: Capture, situation: Situation) -> Iterator[Tip]:
    by_table: dict[int, list[Entry]] = collections.defaultdict(list)
    for entry in capture.of_kind("dataset"):
        if is_a(entry.value, "datasets.arrow_dataset.Dataset") and last_typed(entry) is entry:
            by_table[id(entry.value.data)].append(entry)
    for entries in by_table.values():
        table, rows = entries[0].value.data, sum(len(entry.value) for entry in entries)
        carried = sum(entry.bytes for entry in entries)
        saved = carried - table.nbytes * rows // max(table.num_rows, 1)
        # A table on disk travels as its file's name, and so saves nothing.
        if saved >= max(heavy_bytes(capture), carried // 10):
            calls = "; ".join(f"{entry.path} = {entry.path}.flatten_indices()" for entry in entries)
            yield Tip(
                "whole-table",
                entries[0],
                f"It shows {counted(rows, 'row')}, and carries the whole table of "
                f"{format_size(carried)} that they were taken from.",
                f"Keep only those rows: {calls}.",
                saved,
            )


# `object-array`: numbers that are held as Python objects, one by one.

_FLOAT_BYTES = 8


def object_arrays(capture: Capture, situation: Situation) -> Iterator[Tip]:
    for entry in capture.of_kind("array"):
        array = entry.value
        if entry.bytes < heavy_bytes(capture) or not is_a(array, "numpy.ndarray"):
            continue
        if array.dtype != object or last_typed(entry) is not entry:
            continue
        classes = collections.Counter(map(type, sys.modules["numpy"].asarray(array).flat))
        share = sum(n for cls, n in classes.items() if issubclass(cls, numbers.Real)) / array.size
        if share <= 0.5:
            continue
        fix = f"Store {entry.path}.astype(float) in its place."
        if share < 1:
            fix = (
                f"Keep the other values of {entry.path} apart, and call .astype(float) on the rest."
            )
        yield Tip(
            "object-array",
            entry,
            f"{'All' if share == 1 else 'Most'} of its cells are numbers. As objects they take "
            "four times the memory once loaded, and no two workers share them.",
            fix,
            max(int(share * (entry.bytes - array.size * _FLOAT_BYTES)), 0),
        )
