"""A way by which users' code reaches a cluster."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from closure_probe.tree import Wording


@dataclass(frozen=True)
class Limit:
    """How large a pickle Ray takes. Between the two sizes, it depends on the number of trials."""

    safe_bytes: int
    """It takes this much in every run, and so this caps the budget."""
    refused_bytes: int
    """It never takes this much."""


@dataclass(frozen=True)
class Route:
    """All that `decide` needs to know about one of Ray's entry points."""

    subject: str
    """What users call the code: "trainable", "task", "map function"..."""
    wording: Wording
    limit: Limit | None = None
    obstacle: str = ""
    """Why nothing can be offloaded here, as a sentence without its full stop."""
    is_stored: bool = False
    """Whether Ray puts the code in the object store itself, which leaves nothing to move."""
    can_enclose: bool = True
    """Whether Ray can be handed a pickle of ours here, which `repair` and `leave` need."""
    runtime_env: Any = None
    """That of this one submission, on top of the job's."""

    def accepts(self, size: int) -> bool:
        """Whether plain Ray may take a pickle of `size` bytes."""
        return self.limit is None or size < self.limit.refused_bytes
