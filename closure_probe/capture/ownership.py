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
    user's model and data. It is looked into, down to what it has from elsewhere, such as a writer.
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
        around = [part]
        for holder in list(part.lineage())[1:]:
            package = _package_of(holder)
            if holder is self._root or not is_installed(package):
                break
            if holder.kind in ("container", "function") or type(holder.value) in _BAGS:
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


def _package_of(entry: Entry) -> str:
    """Where the code of an entry's class comes from, or its own if it is a function or class."""
    is_code = entry.kind in ("function", "class")
    code = layers(entry.value)[-1] if is_code else type(entry.value)
    return package_of(getattr(code, "__module__", ""))
