"""`expanded-view` and, for NumPy, `duplicate-storage`: pickle writes all that an array shows."""

from __future__ import annotations

from collections.abc import Iterator

from closure_probe.advice import storages
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.capture.objects import arrays
from closure_probe.compat.classes import is_a
from closure_probe.sizes import format_size


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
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
    for entry, parts, saved in storages.grouped(slices, heavy):
        yield storages.duplicate(entry, parts, last_typed(bases[parts[0]]), saved, there)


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
