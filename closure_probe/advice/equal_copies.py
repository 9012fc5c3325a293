"""`equal-copies`: the same data twice, as `deepcopy` and `save_hyperparameters` leave it.

Buffers are compared by samples, so that gigabytes are never read.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from typing import Any

from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.capture.objects import arrays
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import loaded_class
from closure_probe.tree import Finding

_SMALLEST_BYTES = 1024
_PIECE_BYTES, _FEW_PIECES, _MANY_PIECES = 256, 3, 512
_SAVED_ARGUMENTS = "hparams_initial"


def find(capture: Capture) -> Iterator[Finding]:
    heavy = heavy_bytes(capture)
    copies = _copies(capture) if capture.root.bytes >= 2 * heavy else ()
    repeated: collections.Counter[Entry] = collections.Counter()
    sources: dict[Entry, Entry] = {}
    for copy, size, original in copies:
        above = set(original.lineage())
        for holder in (each for each in copy.lineage() if each not in above):
            repeated[holder] += size
            sources.setdefault(holder, original)
    pending = capture.root.children.copy()
    for entry in pending:
        if repeated[entry] >= max(heavy, entry.bytes * 0.9):
            yield from _finding(entry, _counterpart(entry, sources), capture)
        elif entry.bytes >= heavy:
            pending += entry.children


def _copies(capture: Capture) -> Iterator[tuple[Entry, int, Entry]]:
    """Each buffer that equals a module's, or a nearer one: its entry, its size and its original."""
    in_module = {
        entry for entry in capture.entries if entry.parent and entry.parent.kind == "module"
    }
    order = {entry: (entry not in in_module, n) for n, entry in enumerate(capture.entries)}
    alike: dict[Hashable, dict[int, tuple[Entry, memoryview]]] = collections.defaultdict(dict)
    for vertex, obj in enumerate(capture.graph.objects):
        if (found := _memory(obj)) is not None and len(found[1]) >= _SMALLEST_BYTES:
            address, memory = found
            key = len(memory), _sample(memory, _FEW_PIECES)
            alike[key].setdefault(address, (capture.owner(vertex), memory))
    for group in (each.values() for each in alike.values() if len(each) > 1):
        firsts: dict[bytes, Entry] = {}
        for entry, memory in sorted(group, key=lambda pair: order[pair[0]]):
            if _is_constant(_sample(memory, 8)):
                break  # two buffers of zeros are no copies of each other
            if (first := firsts.setdefault(_sample(memory, _MANY_PIECES), entry)) is not entry:
                yield entry, len(memory), first


def _memory(obj: Any) -> tuple[int, memoryview] | None:
    """The address and the bytes of a contiguous array or of a storage on the CPU."""
    if type(obj) is loaded_class("numpy.ndarray"):
        is_plain = obj.size and obj.flags.forc and not obj.dtype.hasobject
        return (arrays.extent(obj)[0], arrays.memory_behind(obj)[0]) if is_plain else None
    if torch_tensors.is_storage(obj) and (raw := torch_tensors.untyped(obj)).device.type == "cpu":
        return raw.data_ptr(), torch_tensors.host_memory(raw)
    return None


def _sample(memory: memoryview, pieces: int) -> bytes:
    """Evenly spread pieces, which for a small buffer are all of it."""
    last = len(memory) - _PIECE_BYTES
    pieces = min(pieces, len(memory) // _PIECE_BYTES + 1)
    starts = (last * n // (pieces - 1) // 16 * 16 for n in range(pieces))
    return b"".join(memory[start : start + _PIECE_BYTES] for start in starts) + memory[-16:]


def _is_constant(sample: bytes) -> bool:
    return sample[:-16] == sample[:16] * (len(sample) // 16 - 1)


def _counterpart(copy: Entry, sources: dict[Entry, Entry]) -> Entry:
    """What `copy` is a copy of: the nearest thing of its kind and size around its source."""
    around = sources[copy].lineage()
    alike = (e for e in around if e.kind == copy.kind and 0.8 < e.bytes / copy.bytes < 1.25)
    return next(alike, sources[copy])


def _finding(copy: Entry, original: Entry, capture: Capture) -> Iterator[Finding]:
    saved = next((e for e in copy.lineage() if str(e.path.key).endswith(_SAVED_ARGUMENTS)), None)
    if saved is not None and saved.parent is not None:
        names = [e.path.key for e in saved.children if e.bytes * 10 >= saved.bytes]
        message = "save_hyperparameters() has kept a deep copy of its large arguments."
        fix = f"Call self.save_hyperparameters(ignore={names!r}) in its constructor."
        # The arguments themselves go too, from the other of its two dicts.
        dicts = (e for e in saved.parent.children if str(e.path.key).endswith("hparams"))
        given = (e for each in dicts for e in each.children if e.path.key in names)
        size = copy.bytes + sum(map(capture.retained_bytes, given))
        yield Finding("equal-copies", str(saved.parent.path), message, fix, size)
    elif last_typed(copy) is copy and last_typed(original) is original:
        yield Finding(
            "equal-copies",
            str(copy.path),
            f"It holds the same data as {original.path}, going by samples of both.",
            f"Set {copy.path} to None before submitting, and copy {original.path} inside the "
            f"{capture.workers.subject}.",
            copy.bytes,
        )
