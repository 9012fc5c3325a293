"""`Report`, which `measure` returns and errors carry, and `Diff`, the difference between two.

Frozen data from `tree` and `usage` goes in, and text, HTML or JSON comes out. Nothing is measured
here. Read `Report`, below, first, and then `text.py`. `trace_text.py` renders memory traces.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
from dataclasses import dataclass
from typing import Any

from closure_probe.display import printable
from closure_probe.report import files, html, schema, text
from closure_probe.report.changes import Comparison, changes_between
from closure_probe.sizes import format_change, format_size
from closure_probe.tree import Measurement, Node


@dataclass(frozen=True, repr=False)
class Report(Measurement):
    """What a trainable drags along, and what to do about it. It holds no live object."""

    def __getitem__(self, path: str) -> Node:
        """The node at `path`, which may also be one of a node's `also_at`."""
        if path not in self._by_path:
            close = difflib.get_close_matches(str(path), list(self._by_path)[:2000], n=3)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            raise KeyError(f"The report has no node at {path}.{hint}")
        return self._by_path[path]

    def __contains__(self, path: object) -> bool:
        return path in self._by_path

    @functools.cached_property
    def _by_path(self) -> dict[str, Node]:
        roots = filter(None, (self.stored, self.root, self.param_space))
        nodes = [node for root in roots for node in root.walk()]
        aliases = {path: node for node in nodes for path in node.also_at}
        return aliases | {node.path: node for node in nodes}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_by_path"}

    def diff(self, older: Report) -> Diff:
        """What grew, shrank, came and went since `older`."""
        if not isinstance(older, Report):
            raise TypeError(f"diff takes an older Report, not a {type(older).__name__}.")
        return Diff(older, self, changes_between(older, self))

    def to_dict(self) -> dict[str, Any]:
        """Names and sizes as JSON values, with a format version."""
        return schema.to_dict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Report:
        """The inverse of `to_dict`. Anything else raises `FormatError`."""
        return cls(**schema.fields_from(data, "This dict"))

    def save(self, path: files.FilePath) -> None:
        """Write `to_dict()` as JSON. The file is replaced whole or not at all."""
        files.write_atomically(path, files.as_json(self.to_dict()))

    @classmethod
    def load(cls, path: files.FilePath) -> Report:
        """Read a saved report. `FormatError` names the file and the cause."""
        return cls(**schema.fields_from(files.read_json(path), str(path)))

    def to_html(self) -> str:
        """One page that needs no network: a chart, a searchable tree and the findings."""
        return html.report_page(self)

    def to_text(self, max_lines: int | None = text.MAX_LINES) -> str:
        """The report as text. With `max_lines=None` it gives every finding in full."""
        return text.render(self, max_lines)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Report on {printable(self.name)}: {format_size(self.total_bytes)}>"

    def _repr_html_(self) -> str:
        return html.embedded(self.to_html())


@dataclass(frozen=True, repr=False)
class Diff(Comparison):
    """What changed between two reports."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **files.header("diff", 1),
            "name": self.newer.name,
            "older_bytes": self.older.total_bytes,
            "newer_bytes": self.newer.total_bytes,
            "changes": [dataclasses.asdict(change) for change in self.changes],
        }

    def to_html(self) -> str:
        """The newer report's page, with the changes listed and coloured in."""
        return html.report_page(self.newer, self)

    def __str__(self) -> str:
        return text.render_diff(self)

    def __repr__(self) -> str:
        return f"<Diff of {printable(self.newer.name)}: {format_change(self.delta_bytes)}>"

    def _repr_html_(self) -> str:
        return html.embedded(self.to_html())
