"""Where the user's own objects end, and the insides of a library's begin."""

from __future__ import annotations

import argparse
import sys
import types

from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.wrappers import layers
from closure_probe.compat.names import is_a

_WORK = ("module", "optimizer", "loader", "dataset")
_DATA = ("tensor", "array", "frame", "table")
_HOLDERS = ("container", "function", "array", "frame", "column")
_SUBSTANTIAL_BYTES = 100_000
_BAGS = (types.SimpleNamespace, argparse.Namespace)


class Ownership:
    """Finds the object that the user holds, from a part of it.

    Advice on a lock deep inside a `SummaryWriter` should name the writer, since the user treats
    that as one thing. A library's trainer is different, because it holds the user's model and data.
    So the answer is not the trainer, but the first object inside it from another package, such as a
    writer.
    """

    def __init__(self, capture: Capture) -> None:
        self._root = capture.root
        self._holding_work: set[Entry] = set()
        for entry in capture.of_kind(*_WORK, *_DATA):
            if entry.kind in _WORK or entry.bytes >= _SUBSTANTIAL_BYTES:
                for start in (entry, *(holder for holder, _ in entry.aliases)):
                    self._add_with_holders(start)

    def held_by_user(self, part: Entry) -> Entry:
        """The outermost library object around `part` that counts as one thing, or else `part`."""
        around, below = [part], part
        for holder in list(part.lineage())[1:]:
            package = _package_of(holder)
            if below.member.is_foreign:
                around.append(holder)
            below = holder
            if holder is self._root or _is_users(holder):
                break
            if holder.kind in _HOLDERS or type(holder.value) in _BAGS:
                continue
            if holder in self._holding_work and package not in sys.stdlib_module_names:
                while len(around) > 1 and _package_of(around[-1]) == package:
                    around.pop()
                break
            around.append(holder)
        return around[-1]

    def _add_with_holders(self, start: Entry) -> None:
        for entry in start.lineage():
            if entry in self._holding_work:
                return
            self._holding_work.add(entry)


def _is_users(entry: Entry) -> bool:
    return is_users_module(_module_of(entry))


def _package_of(entry: Entry) -> str:
    return package_of(_module_of(entry))


def _module_of(entry: Entry) -> str:
    """Where the code of an entry's class comes from, or its own if it is a function or class."""
    is_code = entry.kind in ("function", "class")
    code = layers(entry.value)[-1] if is_code else type(entry.value)
    return getattr(code, "__module__", "")


def is_typed(entry: Entry) -> bool:
    """Whether a user would type the last step of an entry's path.

    Nobody would type a library's private attribute or variable, or a piece of a reduction.
    """
    member, holder = entry.member, entry.parent
    if holder is None or member.path.root:
        return not member.is_foreign
    kind, name = member.path.steps[0]
    if kind != "attribute" or not name.startswith("_"):
        return kind != "pickled"
    return not (is_librarys(holder) or is_inherited(type(holder.value), name))


def is_inherited(cls: type, attribute: str) -> bool:
    """Whether a library's base class uses that attribute, which is then not the user's own."""
    members = (
        m
        for base in cls.__mro__
        if not is_users_module(base.__module__)
        for m in vars(base).values()
    )
    return any(type(m) is types.FunctionType and attribute in m.__code__.co_names for m in members)


def last_typed(entry: Entry) -> Entry:
    """`entry`, or its holder just before the first step of its path that no user would type."""
    untyped = [ancestor for ancestor in entry.lineage() if not is_typed(ancestor)]
    return (untyped[-1].parent or entry) if untyped else entry


def to_act_on(part: Entry) -> Entry:
    """The object around `part` that a fix may tell the user to replace.

    That is never a part of a library's object, except of a torch module that is not scripted.
    """
    held = last_typed(part)
    for holder in list(held.lineage())[1:]:
        if holder.kind in _HOLDERS and not _is_users(holder):
            continue
        is_open = holder.kind == "module" and not is_a(holder.value, "torch.jit.ScriptModule")
        if is_open or not is_librarys(holder):
            break
        held = holder
    return held


def is_librarys(entry: Entry) -> bool:
    return not _is_users(entry) and type(entry.value) not in _BAGS
