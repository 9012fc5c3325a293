"""`unread`: a heavy attribute that no code in the trainable can read."""

from __future__ import annotations

from collections.abc import Iterator

from closure_probe import paths
from closure_probe.advice.attribute_reads import Escapes, with_methods
from closure_probe.advice.readers import read_by, readers_of
from closure_probe.advice.removal import Removal
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.advice.weight import heavy_bytes
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_typed
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.members import attributes


def find(capture: Capture, situation: Situation) -> Iterator[Tip | str]:
    heavy = heavy_bytes(capture)
    # What cannot be pickled is never looked into, and its repair may well read the attribute.
    broken = {e for vertex in capture.graph.failures for e in capture.owner(vertex).lineage()}
    for holder in capture.of_kind("object"):
        if holder.bytes < heavy or not holder.member.path.root or holder in broken:
            continue
        if not is_typed(holder) or (holder is capture.root and not callable(holder.value)):
            continue
        try:
            read = with_methods(type(holder.value), read_by(readers_of(capture, holder)))
        except Escapes as why:
            if is_users_module(type(holder.value).__module__):
                yield f"Which attributes of {holder.path} go unread is not known, because {why}."
        else:
            yield from _findings(situation, holder, read, heavy)


def _findings(situation: Situation, holder: Entry, read: set[str], heavy: int) -> Iterator[Tip]:
    capture = situation.code
    vertices, values = capture.graph.vertices, attributes(holder.value)
    held = {name: vertices[id(value)] for name, value in values.items() if id(value) in vertices}
    kept = {vertex for name, vertex in held.items() if name in read}
    unread = {name: vertex for name, vertex in held.items() if vertex not in kept}
    removal, told = Removal(capture, holder), set[int]()
    for entry in sorted(holder.children, key=lambda child: -child.bytes):
        if entry.bytes < heavy or entry.vertex in told or entry.vertex not in unread.values():
            continue
        if not is_typed(entry):
            continue
        group, saved = {entry.vertex}, capture.retained_bytes(entry)
        if saved < entry.bytes * 0.9:
            group, saved = removal.with_partners(entry, set(unread.values()), heavy)
        if saved >= heavy:
            told |= group
            others = (holder.path / paths.attribute(n) for n, v in unread.items() if v in group)
            names = [*map(str, dict.fromkeys([entry.path, *others]))]
            yield _finding(situation, entry, names, saved)


def _finding(situation: Situation, entry: Entry, group: list[str], saved: int) -> Tip:
    others = group[1:]
    message = f"The {situation.route.code} never reads it."
    if others:
        message += f" Nor does it read {' or '.join(others)}, and they go only together."
    fix = f"set {' and '.join(group)} to None while it is sent, or keep the data on another object."
    if leave := situation.leaving(group):
        fix = f"{situation.passing(leave)}. Or {fix}"
    fix = fix[0].upper() + fix[1:]
    return Tip("unread", entry, message, fix, saved)
