"""The patterns that users give to `leave`, matched one step of a path at a time.

In a pattern, `*` stands for any text and all else for itself. A search carries a `Progress` down
with it, and so can stop wherever no pattern could match any more.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from closure_probe.paths import Path, Step

Progress = frozenset[int]
"""Each position in the patterns that the path so far can have reached. Empty, nothing can match."""

_OPENINGS = re.compile(r"(?:list\(|getattr\()*")
_ANY_KEY = "[\n]"  # only a star matches it, since a typed key has no raw line break


class Patterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._text: list[str] = []
        self._ends: dict[int, str] = {}
        starts = []
        for pattern in patterns:
            starts.append(len(self._text))
            # A path such as `list(tags)[3]` is matched from its root, without what opens it.
            self._text += (*_OPENINGS.sub("", pattern, count=1), "")
            self._ends[len(self._text) - 1] = pattern
        self._start = self._past_stars(starts)
        self._moves: dict[tuple[Progress, str], Progress] = {}
        self.may_end_at_item = any(pattern.endswith(("]", "*")) for pattern in patterns)
        """Whether an item of a built-in container could be a match."""

    def after(self, progress: Progress, path: Path) -> Progress:
        """The progress after a member's path. A variable's starts from the beginning."""
        if path.root:
            progress = self._read(self._start, path.start)
        for step in path.steps:
            progress = self._take(progress, step)
        return progress

    def matched(self, progress: Progress) -> list[str]:
        """The patterns that the path so far matches whole."""
        return [self._ends[end] for end in self._ends.keys() & progress]

    def _take(self, progress: Progress, step: Step) -> Progress:
        spelled = self._read(progress, step.spelling()[1])
        # `[*]` reaches every value of a dict, also one whose key cannot be typed.
        return spelled | self._read(progress, _ANY_KEY) if step.kind == "nth_value" else spelled

    def _read(self, progress: Progress, text: str) -> Progress:
        for character in text:
            if (move := (progress, character)) not in self._moves:
                staying = [at for at in progress if self._text[at] == "*"]
                moving = [at + 1 for at in progress if self._text[at] == character]
                self._moves[move] = self._past_stars(staying + moving)
            progress = self._moves[move]
        return progress

    def _past_stars(self, positions: list[int]) -> Progress:
        """`positions`, and those that follow where a star stands for nothing."""
        for at in positions:
            if self._text[at] == "*":
                positions.append(at + 1)
        return frozenset(positions)
