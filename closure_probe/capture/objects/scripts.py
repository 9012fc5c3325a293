"""What a module's source says of it as a script: what importing it defines, and what it runs."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
import types

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SUBMITS = re.compile(r"tune|Tuner|remote|serve|map_batches|(Torch|DataParallel|XGBoost)Trainer")


def statements_of(module: types.ModuleType) -> list[ast.stmt]:
    """Its top-level statements, or none if it has no source."""
    try:
        return ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError, SyntaxError):
        return []


def is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


@functools.cache
def names_in_children(script: types.ModuleType) -> frozenset[str]:
    """The top-level names that every child of `multiprocessing` has, however it was started.

    A spawned child imports the script, and a forked one has what was defined before the fork. Both
    have what stands above the main block. No child imports a package's `__main__.py`.
    """
    if os.path.basename(getattr(script, "__file__", "")) == "__main__.py":
        return frozenset()
    names = set[str]()
    for statement in statements_of(script):
        if is_main_block(statement):
            return frozenset(names)
        if isinstance(statement, _DEFINITIONS):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign):
            names.update(target.id for target in statement.targets if type(target) is ast.Name)
    return frozenset()


def is_submitted_by(script: types.ModuleType, name: str) -> bool:
    """Whether the main block, with the definitions that it uses, hands `name` to Ray."""
    statements = statements_of(script)
    unused = {each.name: each for each in statements if isinstance(each, _DEFINITIONS)}
    reached, names = [*filter(is_main_block, statements)], set[str]()
    for statement in reached:
        for node in ast.walk(statement):
            if isinstance(node, ast.Name | ast.Attribute):
                names.add(used := node.id if isinstance(node, ast.Name) else node.attr)
                if used in unused:
                    reached.append(unused.pop(used))
    return name in names and any(map(_SUBMITS.fullmatch, names))
