"""Notice code that a whole trial would run, that may need memory, and that no sample run reached.

Such code is either in a branch that waits for some step or epoch, or after the line at which the
longest run was ended. Whether it needs memory is guessed from the names that it calls.
"""

from __future__ import annotations

import ast
import builtins
import collections
import contextlib
import linecache
import re
from collections.abc import Collection, Iterable, Iterator

SourceLine = tuple[str, int]

_COUNTER = re.compile(r"(^[eit]|epoch|step|iter|iteration)(_idx|_num)?$")
_LIGHT = re.compile(r"save|load|log|print|report|plot|write|check|clean|lr|_rate|Path|Error")
_HEAVY = re.compile(
    r"eval|valid|test|infer|predict|no_grad|generate|sample|deepcopy|train|fit|freeze|Averaged"
)


def missed(lines_run: Iterable[SourceLine], ended_at: Collection[SourceLine]) -> list[SourceLine]:
    """The first line of each such statement. `ended_at` is the stack of the longest run."""
    by_file, found = collections.defaultdict(set), set[SourceLine]()
    for filename, lineno in lines_run:
        by_file[filename].add(lineno)
    for filename, run in by_file.items():
        with contextlib.suppress(SyntaxError, ValueError):
            tree = ast.parse("".join(linecache.getlines(filename)))
            waiting = list(_in_waiting_branches(tree, run))
            for lineno in (lineno for name, lineno in ended_at if name == filename):
                waiting += (s for s in _after(tree, lineno) if run.isdisjoint(_lines(s)))
            found.update((filename, s.lineno) for s in waiting if _may_need_memory(s))
    return sorted(found)


def _in_waiting_branches(tree: ast.AST, run: set[int]) -> Iterator[ast.stmt]:
    """The statements under a test such as `step % 500 == 0` or `epoch > 5`, if none has run."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and node.test.lineno in run and _counts_passes(node.test):
            for branch in node.body, node.orelse:
                lines = {line for statement in branch for line in _lines(statement)}
                if run.isdisjoint(lines.difference(_lines(node.test))):
                    yield from branch


def _counts_passes(test: ast.expr) -> bool:
    nodes = list(ast.walk(test))
    return any(isinstance(node, ast.Mod) for node in nodes) or (
        any(isinstance(node, ast.Compare) for node in nodes)
        and any(_COUNTER.search(_name(node)) for node in nodes)
    )


def _after(tree: ast.AST, lineno: int) -> list[ast.stmt]:
    """The statements that follow a line in its function, in each of the blocks around it."""
    following: list[ast.stmt] = []
    for node in ast.walk(tree):  # it goes from the outside in
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if isinstance(block, list) and any(lineno in _lines(part) for part in block):
                if isinstance(node, ast.FunctionDef):
                    following.clear()
                following += (statement for statement in block if statement.lineno > lineno)
    return following


def _may_need_memory(statement: ast.stmt) -> bool:
    """Whether it unfreezes weights, evaluates, trains, or calls a model or an unknown function."""
    nodes = list(ast.walk(statement))
    if any(_name(node).startswith("requires_grad") for node in nodes):
        return True
    callees = (node.func for node in nodes if isinstance(node, ast.Call))
    return any(
        _HEAVY.search(name) or (isinstance(callee, ast.Name) and not hasattr(builtins, name))
        for callee in callees
        if not _LIGHT.search(name := _name(callee))
    )


def _name(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
