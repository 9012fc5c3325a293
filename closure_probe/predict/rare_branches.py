"""Notice an evaluation that a loop runs only every so many passes, and that a short run missed."""

from __future__ import annotations

import ast
import collections
import contextlib
import linecache
import re
from collections.abc import Iterable, Iterator

from closure_probe.step.recording.places import Place

_HEAVY_CALL = re.compile(r"eval|valid|test|infer|predict|no_grad|generate|sample|deepcopy")


def missed(places: Iterable[Place]) -> Iterator[tuple[str, int]]:
    """The lines such as `if step % 500 == 0:` in the loops around `places`, with none inside."""
    reached: dict[str, set[int]] = collections.defaultdict(set)
    for place in set(places):
        reached[place.filename].add(place.lineno)
        while place.scope:
            place = place.scope.site
            reached[place.filename].add(place.lineno)
    for filename, lines in reached.items():
        with contextlib.suppress(SyntaxError, ValueError):
            nodes = ast.walk(ast.parse("".join(linecache.getlines(filename))))
            loops = (n for n in nodes if isinstance(n, ast.For | ast.While) and _has_any(n, lines))
            branches = {n for loop in loops for n in ast.walk(loop) if isinstance(n, ast.If)}
            for branch in branches:
                if _is_rare(branch) and not any(_has_any(part, lines) for part in branch.body):
                    yield filename, branch.lineno


def _has_any(statement: ast.stmt, lines: set[int]) -> bool:
    return not lines.isdisjoint(range(statement.lineno, (statement.end_lineno or 0) + 1))


def _is_rare(node: ast.If) -> bool:
    if not any(isinstance(n, ast.Mod) for n in ast.walk(node.test)):
        return False
    calls = (n for statement in node.body for n in ast.walk(statement) if isinstance(n, ast.Call))
    names = (ast.unparse(call.func).rpartition(".")[2] for call in calls)
    return any(map(_HEAVY_CALL.search, names))
