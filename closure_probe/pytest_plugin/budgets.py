"""Budgets for a report and its parts, and for the memory of a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest

from closure_probe.display import printable
from closure_probe.paths import Patterns
from closure_probe.report import Report
from closure_probe.sizes import Size, format_apart, parse_size
from closure_probe.step.trace import Trace
from closure_probe.tree import Node

# Check a report against a budget for the whole and budgets for its parts.

_MOST_NAMED = 10


@dataclass(frozen=True)
class Budget:
    total_bytes: int
    parts: Mapping[str, int]
    """By path pattern, in which `*` stands for any text and everything else for itself."""
    stored_bytes: int | None = None

    @classmethod
    def parse(
        cls, total: Size, parts: Mapping[str, Size] | None = None, stored: Size | None = None
    ) -> Budget:
        parts = {} if parts is None else parts
        if not isinstance(parts, Mapping) or not all(isinstance(key, str) for key in parts):
            raise TypeError("parts must map patterns to sizes, as in {'self.*_loader': '100kB'}.")
        sizes = {key: parse_size(size) for key, size in parts.items()}
        return cls(parse_size(total), sizes, None if stored is None else parse_size(stored))

    def breaches(self, report: Report) -> list[str]:
        """One sentence for each way in which `report` is outside this budget."""
        found = [f"Ray cannot pickle {path}." for path in report.paths_with("unpicklable")]
        if report.total_bytes > self.total_bytes:
            found.append(_over(report.name, report.total_bytes, self.total_bytes))
        if self.stored_bytes is not None and report.stored_bytes > self.stored_bytes:
            what = f"The stored data of {report.name}"
            found.append(_over(what, report.stored_bytes, self.stored_bytes))
        for pattern, allowed in self.parts.items():
            matches = list(_outermost_matches(report, pattern))
            if not matches and allowed:  # with a budget of 0, no match is the goal
                found.append(f"The pattern {pattern} matches nothing in {report.name}.")
            found += (_over(path, n.bytes, allowed) for path, n in matches if n.bytes > allowed)
        if len(found) > _MOST_NAMED:
            found[_MOST_NAMED:] = [f"... and {len(found) - _MOST_NAMED:,} more."]
        return [printable(sentence) for sentence in found]


def _over(name: str, size: int, allowed: int) -> str:
    return "{} is {}, over its budget of {}.".format(name, *format_apart(size, allowed))


def _outermost_matches(report: Report, pattern: str) -> Iterator[tuple[str, Node]]:
    matches = Patterns([pattern]).match
    pending = [report.root]
    for node in pending:
        if path := next(filter(matches, (node.path, *node.also_at)), None):
            yield path, node
        else:
            pending += node.children


# The `memory_budget` fixture's context manager.


class MemoryBudget(Trace):
    def __init__(self, item: pytest.Item, budget: Size) -> None:
        super().__init__()
        self._item, self._allowed = item, parse_size(budget)

    def __exit__(self, *exc_info: Any) -> None:
        __tracebackhide__ = True
        super().__exit__(*exc_info)
        if exc_info[0] is not None:
            return
        self._item.user_properties.append(("peak_bytes", self.peak_bytes))
        if self.peak_bytes > self._allowed:
            peak, allowed = format_apart(self.peak_bytes, self._allowed)
            pytest.fail(f"The peak of {peak} is over the budget of {allowed}.\n\n{self}")
        if self.gaps:
            pytest.fail(f"The budget could not be checked. {' '.join(self.gaps)}")
