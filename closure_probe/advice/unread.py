"""Findings on an object that is captured whole, though the code reads only a little of it."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from closure_probe import paths
from closure_probe.advice.reads import Reader, read_by, readers_of, with_methods
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import FATAL_CODES, Tip, heavy_bytes
from closure_probe.bytecode import Escapes, attributes_assigned, global_names, nested_code
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_typed
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.members import ATOMS, attributes
from closure_probe.capture.objects.wrappers import name_of

# `unread`: a heavy attribute that no code in the trainable can read.


def unread_attributes(capture: Capture, situation: Situation) -> Iterator[Tip | str]:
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


# `whole-object`: a function reads a few light attributes, and so captures all of their object.
#
# Copying those attributes into local variables mends everything else in that object at once. So
# this fix goes ahead of the fixes for those other things, and is a finding only where there are
# none.

WHOLE_OBJECT_CODE = "whole-object"

_MOST_NAMES = 6
_MENDED = (*FATAL_CODES, "unread")


class _Copies(NamedTuple):
    fix: str
    staying: set[int]
    """The vertices that are still pickled afterwards."""
    saves_bytes: int


def whole_objects_first(capture: Capture, tips: list[Tip]) -> tuple[list[Tip], list[Tip]]:
    """Lead with local copies wherever they serve.

    Returns:
        The tips to show, and further ones that only count towards the saving.
    """
    fatal = {
        ancestor for tip in tips if tip.code in FATAL_CODES for ancestor in tip.entry.lineage()
    }
    counted = []
    for holder in _holders(capture, fatal):
        if (copies := _copies(capture, holder)) is None:
            continue
        mended = [
            tip
            for tip in tips
            if tip.code in _MENDED and tip.entry.vertex not in copies.staying
            if holder in tip.entry.lineage()
        ]
        is_light = holder.bytes - copies.saves_bytes <= holder.bytes // 10
        if not any(tip.code != "unread" for tip in mended) and not is_light:
            continue
        message = "All of it is sent, though little of it is read."
        whole = Tip(WHOLE_OBJECT_CODE, holder, message, copies.fix, copies.saves_bytes)
        if mended:
            counted.append(whole)
            tips = [*_led(mended, tips, copies.fix, holder)]
        elif copies.saves_bytes >= heavy_bytes(capture):
            tips = [*tips, whole]
    return tips, counted


def _led(mended: list[Tip], tips: list[Tip], fix: str, holder: Entry) -> Iterator[Tip]:
    """`tips`, of which the `mended` ones now begin with `fix`, or refer to it."""
    also = f"The first fix for {holder.path} mends this too."
    for tip in tips:
        if any(tip is other for other in mended):
            tip = tip._replace(fix=f"{fix if tip is mended[0] else also} Otherwise: {tip.fix}")
        yield tip


def _holders(capture: Capture, fatal: set[Entry]) -> Iterator[Entry]:
    """The objects that variables hold, and that are heavy or cannot travel."""
    for entry in capture.entries:
        if issubclass(type(entry.value), types.ModuleType):
            continue  # a lazy module pickles an index of its names
        is_variable = entry.member.path.root and entry.parent is not None and is_typed(entry)
        is_instance = entry.kind not in ("function", "class", "container")
        if is_variable and is_instance and (entry in fatal or entry.bytes >= heavy_bytes(capture)):
            yield entry


def _copies(capture: Capture, holder: Entry) -> _Copies | None:
    graph, removal = capture.graph, Removal(capture, holder)
    outside = removal.reached([0], stop=[holder.vertex])
    with contextlib.suppress(Escapes):
        readers = readers_of(capture, holder, outside)
        names = sorted(read_by(readers))
        if len(names) > _MOST_NAMES or not all(_can_change(reader) for reader in readers):
            return None
        values = [_plain_attribute(holder, name) for name in names]
        kept = removal.reached(graph.vertices[id(v)] for v in values if id(v) in graph.vertices)
        if holder.vertex not in kept and not kept & graph.failures.keys():
            saved = capture.root.bytes - sum(graph.sizes[v] for v in outside | kept)
            return _Copies(_fix(holder, readers, names), outside | kept, saved)
    return None


def _can_change(reader: Reader) -> bool:
    """Whether it is the user's function, and assigns to none of those attributes."""
    function = reader.function
    if function is None or not is_users_module(function.__globals__.get("__name__")):
        return False
    return reader.names.isdisjoint(attributes_assigned(function.__code__))


def _plain_attribute(holder: Entry, name: str) -> object:
    """The value of an attribute. It raises for a method or a property, which needs the object."""
    obj, missing = holder.value, object()
    in_class = inspect.getattr_static(type(obj), name, missing)
    is_slot = type(in_class) is types.MemberDescriptorType
    if hasattr(type(in_class), "__get__") and not is_slot:
        raise Escapes(f"{name} is not plain data")
    children = {child.path.key: child.value for child in holder.children if child.path.steps}
    value = (children | attributes(obj)).get(name, missing if is_slot else in_class)
    if value is missing or (value is in_class and type(value) not in (*ATOMS, str)):
        raise Escapes(f"{name} is not its own")
    return value


def _fix(holder: Entry, readers: Sequence[Reader], names: list[str]) -> str:
    owner, users = holder.member.path.root, dict.fromkeys(name_of(r.function) for r in readers)
    who = " and ".join("the lambda" if name == "lambda" else name for name in users)
    has_method = any(reader.is_method for reader in readers)
    plain = f"Make {who} a plain function. " if has_method else ""
    if not names:
        return f"{plain}Nothing in it needs {owner}."
    parts = [part for reader in readers for part in nested_code(reader.function.__code__)]
    taken = {name for part in parts for name in (*part.co_varnames, *part.co_freevars)}
    taken.update(name for reader in readers for name in global_names(reader.function.__code__))
    lines = "; ".join(f"{_variable(owner, name, taken)} = {owner}.{name}" for name in names)
    these = "that variable" if len(names) == 1 else "those variables"
    return (
        f"{plain}Put `{lines}` above {'it' if plain else who}, and use {these} in place of {owner}."
    )


def _variable(owner: str, name: str, taken: set[str]) -> str:
    """A name that hides no other, as `config = self.config` would hide a parameter."""
    return f"{owner}_{name}" if name in taken else name


# What a pickle loses when several attributes of one object go together.


class Removal:
    def __init__(self, capture: Capture, holder: Entry) -> None:
        self._capture, self._holder = capture, holder

    def with_partners(self, entry: Entry, removable: set[int], heavy: int) -> tuple[set[int], int]:
        """The vertices in `removable` that must go with `entry`, and the bytes that this saves.

        Another attribute has to go too if it would keep a heavy part of the entry in the pickle.
        """
        capture, sizes = self._capture, self._capture.graph.sizes
        needed = self.reached([0], cut=removable)
        own = {v for v in self.reached([entry.vertex], stop=needed) if self._is_below(v, entry)}
        group = {entry.vertex}
        for other in removable - needed - group:
            if sum(sizes[v] for v in self.reached([other], stop=needed) & own) >= heavy:
                group.add(other)
        return group, capture.root.bytes - sum(sizes[v] for v in self.reached([0], cut=group))

    def _is_below(self, vertex: int, entry: Entry) -> bool:
        return entry in self._capture.owner(vertex).lineage()

    @functools.cached_property
    def _held(self) -> dict[int, list[int]]:
        graph, held = self._capture.graph, collections.defaultdict(list)
        for vertex in range(len(graph.sizes)):
            for holder in graph.holders(vertex):
                held[holder].append(vertex)
        return held

    def reached(
        self, starts: Iterable[int], cut: Collection[int] = (), stop: Collection[int] = ()
    ) -> set[int]:
        """What `starts` lead to, except through `stop` or the holder's attributes in `cut`."""
        pending = [vertex for vertex in starts if vertex not in stop]
        reached = set(pending)
        for vertex in pending:
            is_holders = self._capture.owner(vertex) is self._holder
            for held in self._held[vertex]:
                if held not in reached and held not in stop and not (is_holders and held in cut):
                    reached.add(held)
                    pending.append(held)
        return reached
