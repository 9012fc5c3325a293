"""Whether a worker would find a module, and would find it as it is here."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.machinery
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from closure_probe.capture.objects import authors, scripts
from closure_probe.capture.objects.authors import Author
from closure_probe.capture.objects.variables import of_module
from closure_probe.compat import picklers, ray_core, ray_remote, ray_workers

# Whether a worker would find a module.
#
# The driver's own `sys.path` does not say, since workers lack what the driver added at run time. A
# module that is installed is surely found. On one machine, so is a module in a folder that Ray
# gives its workers. For any other module, we ask a worker on each node, or a new process.

_FIND = "import importlib.util as u, sys; del sys.path[0]; print(bool(u.find_spec(sys.argv[1])))"


@dataclass
class Workers:
    """The processes that are to load one submission."""

    runtime_env: Any = None
    """The submission's own runtime environment, if it has one. The job's applies anyway."""
    are_real: bool = False
    """Whether anything is being submitted, and not only measured."""
    import_script: bool = False
    """Whether they get the script and the import path of this process, as spawned ones do."""
    sent: set[str] = field(default_factory=set)
    """The packages that `repair` sends along as source."""

    def find(self, module: str) -> bool | None:
        """Whether they can import `module`, or None if there is no telling."""
        package = package_of(module)
        return package in self.sent or is_surely_found(package) or self.ask(module)

    def ask(self, module: str) -> bool | None:
        """Ask a worker, or a process like one, if it finds `module`. That can take a second."""
        package = package_of(module)
        if _is_test_module(module) and not (self.are_real and ray_core.is_connected()):
            return True
        if ray_workers.will_join_cluster() or (self.runtime_env and not ray_core.is_connected()):
            return None
        if ray_core.is_connected():
            env = json.dumps(dict(self.runtime_env or {}), sort_keys=True, default=str)
            nodes = ray_workers.nodes_that_may_differ()
            return _workers_find(package, env, nodes, ray_remote.current_job())
        return _new_process_finds(package)


def package_of(module: str) -> str:
    return str(module).partition(".")[0]


def is_surely_found(module: str) -> bool:
    """Whether workers find `module`, as far as that is known without asking."""
    package = package_of(module)
    if package == "__main__":
        return False
    if (author := authors.of_module(package)) in (Author.RUNTIME, Author.LIBRARY):
        return True
    if package not in sys.modules:
        return True  # libraries give parts of themselves names that no finder knows
    if not (getattr(sys.modules[package], "__file__", None) or ".py").endswith(".py"):
        return True
    if ray_workers.nodes_that_may_differ():
        return False  # Ray gives workers the names of folders, and none of their files
    folders = ray_workers.added_folders()
    if author is Author.ADDED_LIBRARY:
        folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return importlib.machinery.PathFinder.find_spec(package, folders) is not None


def goes_by_name(obj: Any) -> bool:
    """Whether workers find `obj` by its module and name. Most lack the script."""
    if getattr(obj, "__module__", None) == "__main__":
        return picklers.names_script_object(obj)
    return is_found_by_name(obj)


def is_found_by_name(obj: Any) -> bool:
    """Whether `pickle` would find `obj` under its module and name. `__main__` counts."""
    try:
        name = f"{obj.__module__}:{obj.__qualname__}"
        return obj.__module__ in sys.modules and pkgutil.resolve_name(name) is obj
    except (AttributeError, ValueError):
        return False


def _is_test_module(module: str) -> bool:
    """Whether pytest loaded `module`. A test that only measures its classes needs no alarm."""
    loader = getattr(sys.modules.get(module), "__loader__", None)
    return type(loader).__name__ == "AssertionRewritingHook"


@functools.lru_cache(maxsize=256)
def _workers_find(
    package: str, runtime_env: str, nodes: tuple[str, ...], _job: object
) -> bool | None:
    return ray_workers.workers_find(package, json.loads(runtime_env), nodes)


@functools.lru_cache(maxsize=256)
def _new_process_finds(package: str) -> bool | None:
    """Ask a new interpreter, which sees `PYTHONPATH` and editable installs as local workers do."""
    done = subprocess.run([sys.executable, "-c", _FIND, package], capture_output=True, text=True)
    return None if done.returncode else done.stdout.endswith("True\n")


# Find the globals of a module that a fresh import would not give, by reading its source.
#
# It is sure only of a global that the module sets to a literal, defines, or never binds.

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
    if not (statements := scripts.statements_of(module)):
        return None
    values: dict[str, Any] = {}
    for statement in statements:
        is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.AsyncFunctionDef)
        if is_definition and not getattr(statement, "decorator_list", None):
            values[vars(statement)["name"]] = _DEFINED
            continue
        if scripts.is_main_block(statement):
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
