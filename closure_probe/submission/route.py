"""A way by which users' code reaches a cluster."""

from __future__ import annotations

from dataclasses import dataclass

from closure_probe.tree import Wording


@dataclass(frozen=True)
class Route:
    """All that `decide` needs to know about one of Ray's entry points."""

    subject: str
    """What users call the code: "trainable", "task", "map function"..."""
    wording: Wording
    limit_bytes: int | None = None
    """The largest pickle that Ray accepts here, if there is a largest."""
    obstacle: str = ""
    """Why nothing can be offloaded here, as a sentence without its full stop."""
    is_stored: bool = False
    """Whether Ray puts the code in the object store itself, which leaves nothing to move."""

    def accepts(self, size: int) -> bool:
        """Whether plain Ray takes a pickle of `size` bytes."""
        return self.limit_bytes is None or size <= self.limit_bytes
