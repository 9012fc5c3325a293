"""Find the globals of a module that a fresh import would not give, by reading its source.

It is sure only of a global that the module sets to a literal, defines, or never binds.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import types
from typing import Any

from closure_probe.capture.objects.variables import of_module

_UNKNOWN, _UNBOUND, _DEFINED = object(), object(), object()


def changed_since_import(module: types.ModuleType) -> list[str]:
    """The names of the globals that have surely been added, replaced or changed in place."""
    if (at_import := _values_at_import(module)) is None:
        return []
    return [
        name
        for name, value in of_module(module).items()
        if _has_changed(name, value, at_import.get(name, _UNBOUND))
    ]


def _values_at_import(module: types.ModuleType) -> dict[str, Any] | None:
    """The names that importing binds, with the values of literals. None if that cannot be known."""
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError, SyntaxError):
        return None
    values: dict[str, Any] = {}
    for statement in statements:
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.AsyncFunctionDef)
        if is_definition and not getattr(statement, "decorator_list", None):
            values[vars(statement)["name"]] = _DEFINED
            continue
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AsyncFunctionDef):
                values[node.name] = _UNKNOWN
            elif isinstance(node, ast.alias):
                values[(node.asname or node.name).partition(".")[0]] = _UNKNOWN
            elif isinstance(node, ast.Name):
                own = vars(module).get(node.id)
                if inspect.isfunction(own) and own.__globals__ is vars(module):
                    return None  # importing runs its own code, which may bind or fill anything
                values[node.id] = _UNKNOWN
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                with contextlib.suppress(ValueError, TypeError):
                    values[name] = ast.literal_eval(value)
    return None if "*" in values else values


def _has_changed(name: str, value: object, at_import: object) -> bool:
    if at_import is _UNKNOWN or issubclass(type(value), types.ModuleType):
        return False  # importing a submodule binds it in its package
    if at_import is _DEFINED:
        return getattr(value, "__qualname__", None) != name
    try:
        return type(value) is not type(at_import) or bool(value != at_import)
    except ValueError:  # an array among its items
        return True
