"""Where the user's own objects end, and the insides of a library's begin."""

from __future__ import annotations

import argparse
import sys
import types

from closure_probe.capture.entries import Capture, Entry
from closure_probe.capture.importable import is_installed, package_of
from closure_probe.capture.wrappers import layers

_WORK = ("module", "optimizer", "loader", "dataset")
_DATA = ("tensor", "array", "frame", "table")
_SUBSTANTIAL_BYTES = 100_000
_BAGS = (types.SimpleNamespace, argparse.Namespace)


class Ownership:
    """Finds the object that the user holds, from a part of it.

    A writer is one thing, whatever threads and locks it has. But a library's trainer holds the
    user's model and data, and so its parts count singly.
    """

    def __init__(self, capture: Capture) -> None:
        self._root = capture.root
        self._holding_work: set[Entry] = set()
        for entry in capture.of_kind(*_WORK, *_DATA):
            if entry.kind in _WORK or entry.bytes >= _SUBSTANTIAL_BYTES:
                for start in (entry, *(holder for holder, _ in entry.aliases)):
                    self._add_with_holders(start)

    def held_by_user(self, part: Entry) -> Entry:
        """The outermost library object around `part` that is one thing, or else `part` itself."""
        held = part
        for holder in list(part.lineage())[1:]:
            if holder is self._root or not is_installed(_module_of(holder)):
                break
            if holder.kind in ("container", "function") or type(holder.value) in _BAGS:
                continue
            is_pythons = package_of(_module_of(holder)) in sys.stdlib_module_names
            if holder in self._holding_work and not is_pythons:
                break
            held = holder
        return held

    def _add_with_holders(self, start: Entry) -> None:
        for entry in start.lineage():
            if entry in self._holding_work:
                return
            self._holding_work.add(entry)


def _module_of(entry: Entry) -> str:
    """Where the code of an entry's class comes from, or its own if it is a function or class."""
    is_code = entry.kind in ("function", "class")
    return str(getattr(layers(entry.value)[-1] if is_code else type(entry.value), "__module__", ""))
