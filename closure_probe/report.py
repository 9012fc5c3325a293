"""The report that `measure` returns and that errors carry."""

from __future__ import annotations

import difflib
import functools
from dataclasses import dataclass

from closure_probe.render import text
from closure_probe.sizes import format_size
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
        nodes = [node for root in (self.root, self.param_space) if root for node in root.walk()]
        aliases = {path: node for node in nodes for path in node.also_at}
        return aliases | {node.path: node for node in nodes}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_by_path"}

    def to_text(self, max_lines: int | None = text.MAX_LINES) -> str:
        """The report in ASCII. With `max_lines=None` it gives every finding in full."""
        return text.render(self, max_lines)

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<Report on {text.printable(self.name)}: {format_size(self.total_bytes)}>"
