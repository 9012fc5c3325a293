"""Learn which code is plain Python, which runs no torch operator, so that a trace can skip it.

Following a line takes a hundred times as long as running a simple one. A line or a function that
has run many times without an operator is unlikely to run one later. If it does, its memory still
counts, and goes to the last line that was followed.

`sys.monitoring` can switch a plain line off. Under `sys.settrace`, as before Python 3.12, calls and
many lines still cost a callback, so plain code stays several times slower than untraced.
"""

from __future__ import annotations

import collections
import dis
import re
from collections.abc import Iterable, Sequence
from types import CodeType

from closure_probe.step.recording.places import Place, Scope, source_at

_MANY_RUNS = 256
_CALLS_TORCH = re.compile(r"\btorch\.[\w.]+\(")
_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in _COMPREHENSIONS


class PlainCode:
    def __init__(self) -> None:
        self.lines: dict[str, set[int]] = collections.defaultdict(set)
        """The plain lines of each file. Tracers hold these sets, so change them only in place."""
        self.loops: dict[str, set[int]] = collections.defaultdict(set)
        """Lines that looped without an operator, as `torch.tensor([... for ...])` does."""
        self.has_lines = False
        self._functions: dict[int, CodeType] = {}
        self._runs: collections.Counter[tuple[str, int]] = collections.Counter()
        self._calls: collections.Counter[CodeType] = collections.Counter()
        self._busy_lines: set[tuple[str, int]] = set()
        self._busy_code: set[CodeType] = set()

    def is_function(self, code: CodeType) -> bool:
        """Whether `code` is a plain function."""
        return id(code) in self._functions

    def has_run_every_line(self, code: CodeType) -> bool:
        """Whether every line of a plain function has run. A branch that has not may allocate."""
        _, *starts = (line for _, line in dis.findlinestarts(code) if line)  # the first is `def`
        return all(self._runs[code.co_filename, line] for line in starts)

    def learn(self, trail: Sequence[Place], busy: Iterable[Place]) -> None:
        """Update what is plain from a trail. `busy` are its places at which an operator ran."""
        busy_lines = self._note_busy(busy)
        runs = collections.Counter(place.inner or place.line for place in trail)
        self._runs.update(runs)
        for line in runs.keys() - busy_lines:
            filename, lineno = line
            if runs[line] >= _MANY_RUNS:
                self.loops[filename].add(lineno)
            is_idle = self._runs[line] >= _MANY_RUNS and line not in self._busy_lines
            if is_idle and not _CALLS_TORCH.search(source_at(*line)):
                self.lines[filename].add(lineno)
                self.has_lines = True

        scopes = {place.scope for place in trail}
        codes = [scope.code for scope in scopes if scope and scope.kind.has_lines]
        self._calls.update(codes)
        for code in {id(code): code for code in codes}.values():
            if self._calls[code] >= _MANY_RUNS and code not in self._busy_code:
                self._functions[id(code)] = code

    def _note_busy(self, busy: Iterable[Place]) -> set[tuple[str, int]]:
        """Mark these places and all their callers as never plain. Return the lines among them."""
        lines: set[tuple[str, int]] = set()
        scopes: set[Scope] = set()
        for place in busy:
            lines.update((place.line, place.inner or place.line))
            while (scope := place.scope) and scope not in scopes:
                scopes.add(scope)
                place = scope.site
                lines.update((place.line, place.inner or place.line))
        self._busy_lines |= lines
        self._busy_code.update({id(scope.code): scope.code for scope in scopes}.values())
        return lines
