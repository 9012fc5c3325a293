"""The argument that leaves an object behind, as a fix offers it."""

from __future__ import annotations

from closure_probe import paths
from closure_probe.capture.naming.entries import Entry


def leave_line(entry: Entry) -> str:
    """`leave` cuts references, so this names all of them that do not go with the object itself."""
    others = [path for path in entry.also_at if not paths.is_within(path, entry.path)]
    return f"leave={[entry.path, *others]!r}"
