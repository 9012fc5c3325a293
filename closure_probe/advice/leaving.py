"""The argument that leaves an object behind, as a fix offers it."""

from __future__ import annotations

from closure_probe.capture.naming.entries import MOST_ALIASES, Entry


def leave_line(entry: Entry) -> str:
    """A `leave=` with every path to the object, since leaving only one would keep it pickled."""
    names = [entry.path, *(path for path in entry.also_at if not path.is_within(entry.path))]
    if len(entry.aliases) == MOST_ALIASES:  # there may be more, as each of many clients has one
        names = [*dict.fromkeys(path.with_any_index() for path in names)]
    return f"leave={[*map(str, names)]!r}"
