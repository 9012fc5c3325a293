"""Find data that is captured twice, and prove that the copies are equal."""

from __future__ import annotations

import collections
import hashlib
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip, heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_librarys, last_typed
from closure_probe.capture.objects import arrays
from closure_probe.capture.objects.members import columns_of
from closure_probe.capture.sizing import reductions
from closure_probe.capture.sizing.counter import replay
from closure_probe.compat import torch_storages, torch_tensors
from closure_probe.compat.names import is_a, loaded_class

# `equal-copies`: the same data twice, as `deepcopy` and `save_hyperparameters` leave it.
#
# Samples of each buffer suggest what may be a copy, so that most data is never read. A suspect is
# then compared in full. If it differs anywhere, the search goes on among its members.

_SMALLEST_BYTES = 1024
_PIECE_BYTES, _FEW_PIECES, _MANY_PIECES = 256, 3, 512
_SAVED_ARGUMENTS = "hparams_initial"


def equal_copies(capture: Capture, situation: Situation) -> Iterator[Tip]:
    heavy = heavy_bytes(capture)
    copies = _copies(capture) if capture.root.bytes >= 2 * heavy else ()
    repeated: collections.Counter[Entry] = collections.Counter()
    sources: dict[Entry, Entry] = {}
    for copy, size, original in copies:
        above = set(original.lineage())
        for holder in (ancestor for ancestor in copy.lineage() if ancestor not in above):
            repeated[holder] += size
            sources.setdefault(holder, original)
    pending = capture.root.children.copy()
    for entry in pending:
        is_suspect = repeated[entry] >= max(heavy, entry.bytes * 0.9)
        if is_suspect and (finding := _finding(entry, sources[entry], situation)):
            yield finding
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
    for group in (candidates.values() for candidates in alike.values() if len(candidates) > 1):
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
    if torch_tensors.is_storage(obj) and (raw := torch_storages.untyped(obj)).device.type == "cpu":
        return raw.data_ptr(), torch_storages.host_memory(raw)
    return None


def _sample(memory: memoryview, pieces: int) -> bytes:
    """Evenly spread pieces, which for a small buffer are all of it."""
    last = len(memory) - _PIECE_BYTES
    pieces = min(pieces, len(memory) // _PIECE_BYTES + 1)
    starts = (last * n // (pieces - 1) // 16 * 16 for n in range(pieces))
    return b"".join(memory[start : start + _PIECE_BYTES] for start in starts) + memory[-16:]


def _is_constant(sample: bytes) -> bool:
    return sample[:-16] == sample[:16] * (len(sample) // 16 - 1)


def _finding(copy: Entry, source: Entry, situation: Situation) -> Tip | None:
    """`source` has the original of one of the buffers in `copy`."""
    saved = next((e for e in copy.lineage() if str(e.path.key).endswith(_SAVED_ARGUMENTS)), None)
    if saved is not None and saved.parent is not None:
        is_own = not is_librarys(saved.parent)  # or the constructor is not the user's to change
        return _saved_arguments(copy, saved, saved.parent, situation.code) if is_own else None
    if last_typed(copy) is not copy:
        return None
    for original in _possible_originals(copy, source):
        if (differences := _differences(copy.value, original.value)) is None:
            continue
        how = "copy" if copy.kind == original.kind else "make it from"
        fix = f"Set {copy.path} to None before submitting, and {how} {original.path} "
        fix += f"{situation.there}."
        if differences:
            fix += f" Then set again what differs on the copy: {', '.join(sorted(differences))}."
        message = f"It holds the same data as {original.path}."
        return Tip("equal-copies", copy, message, fix, copy.bytes, [original])
    return None


def _possible_originals(copy: Entry, source: Entry) -> list[Entry]:
    """What is around `source` and large enough: nearest first, but first those of its kind."""
    above = set(copy.lineage())
    around = (e for e in source.lineage() if e not in above and last_typed(e) is e)
    return sorted(
        (e for e in around if e.bytes > copy.bytes * 0.8), key=lambda e: e.kind != copy.kind
    )


def _saved_arguments(copy: Entry, saved: Entry, module: Entry, capture: Capture) -> Tip:
    """Lightning makes this copy itself, so there is nothing to compare."""
    names = [e.path.key for e in saved.children if e.bytes * 10 >= saved.bytes]
    message = "save_hyperparameters() has kept a deep copy of its large arguments."
    fix = f"Call self.save_hyperparameters(ignore={names!r}) in its constructor."
    # The arguments themselves go too, from the other of its two dicts.
    dicts = (e for e in module.children if str(e.path.key).endswith("hparams"))
    given = (e for holder in dicts for e in holder.children if e.path.key in names)
    size = copy.bytes + sum(map(capture.retained_bytes, given))
    return Tip("equal-copies", module, message, fix, size)


def _differences(copy: Any, original: Any) -> set[str] | None:
    """The names of the settings in which a copy differs, or None if it is no copy."""
    ours, theirs = contents_of(copy), contents_of(original)
    if ours is None or theirs is None:
        return None
    if _is_only_arrays(copy):
        return (
            set() if len(found_among(ours.buffers, theirs.buffers)) == len(ours.buffers) else None
        )
    if not ours.has_buffers_of(theirs):
        return None
    if ours.rest == theirs.rest:
        return set()
    are_modules = is_a(copy, "torch.nn.Module") and is_a(original, "torch.nn.Module")
    return _differing_settings(copy, original) if are_modules else None


def _is_only_arrays(obj: Any) -> bool:
    """Whether all of its data is in buffers, as that of a tensor or a state dict is."""
    return all(
        is_a(item, "torch.Tensor") or (is_a(item, "numpy.ndarray") and _memory(item) is not None)
        for item in (columns_of(obj) or [[obj]])[-1]
    )


def _differing_settings(copy: Any, original: Any) -> set[str] | None:
    """For modules with equal weights, such as a frozen copy. None if they have different layers."""
    ours, theirs = torch_tensors.submodules(copy), torch_tensors.submodules(original)
    if list(map(type, ours)) != list(map(type, theirs)):
        return None
    names = set()
    for first, second in zip(map(_settings, ours), map(_settings, theirs), strict=True):
        names |= {name for name in first | second if first.get(name) != second.get(name)}
    return names


def _settings(module: Any) -> dict[str, object]:
    """What one layer has besides its weights and sublayers, in a form that can be compared."""
    _, attributes = torch_tensors.module_contents(module)
    attributes["requires_grad"] = [
        parameter.requires_grad for parameter in torch_tensors.registered(module, "parameters")
    ]
    return {
        name: (found := contents_of(value)) and found.rest for name, value in attributes.items()
    }


# Compare objects' data in full. Samples suggest what may be a copy, and this decides.

_COMPARED_BYTES = 2**18


class Contents(NamedTuple):
    """An object's pickle, with the memory of its arrays and tensors set apart and not copied."""

    buffers: list[memoryview]
    rest: bytes
    """A hash of all else: classes, shapes, and values that are Python objects."""

    def has_buffers_of(self, other: Contents) -> bool:
        """Whether both have equal buffers, in the same order."""
        is_as_long = len(self.buffers) == len(other.buffers)
        return is_as_long and all(map(are_equal, self.buffers, other.buffers))


def contents_of(obj: object) -> Contents | None:
    """None if `obj` cannot be pickled, or has tensors that could only be read by copying them."""

    def reduce(part: Any) -> Any:
        if is_a(part, "torch.Tensor") and not part.is_cpu:
            raise pickle.PicklingError("it is on another device")
        if not torch_tensors.is_storage(part):
            return None
        # Not over the memoryview itself: see `buffer_over`. We keep only its `raw()`.
        memory = pickle.PickleBuffer(torch_storages.host_memory(part).obj)
        return tuple, (getattr(part, "dtype", None), memory)

    buffers: list[pickle.PickleBuffer] = []
    rest = hashlib.blake2b()
    try:
        with reductions.current_or_closed().without_guesses():
            replay(obj, rest.update, reduce, buffers.append)
    except Exception:
        return None
    return Contents([buffer.raw() for buffer in buffers], rest.digest())


def found_among(wanted: Sequence[memoryview], offered: Iterable[memoryview]) -> set[int]:
    """The positions of the `wanted` buffers that equal any of the `offered`."""
    waiting = collections.defaultdict(list)
    for position, buffer in enumerate(wanted):
        waiting[_fingerprint(buffer)].append(position)
    found = {position for position, buffer in enumerate(wanted) if not len(buffer)}
    for buffer in offered:
        if alike := waiting.get(_fingerprint(buffer)):
            found.update(position for position in alike if are_equal(wanted[position], buffer))
            alike[:] = [position for position in alike if position not in found]
    return found


def are_equal(first: memoryview, second: memoryview) -> bool:
    """Compare with `startswith`, which is `memcmp`. Two views' own `==` goes item by item."""
    pieces = (
        slice(start, start + _COMPARED_BYTES) for start in range(0, len(first), _COMPARED_BYTES)
    )
    return len(first) == len(second) and all(
        bytes(first[piece]).startswith(second[piece]) for piece in pieces
    )


def _fingerprint(memory: memoryview) -> Hashable:
    middle = len(memory) // 2
    return len(memory), bytes(memory[:64]), bytes(memory[middle : middle + 64]), bytes(memory[-64:])
