"""Load or start the user's code, as Python itself would."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from closure_probe.compat import python_internals
from closure_probe.errors import describe_error


class UsageError(Exception):
    pass


def starter(program: list[str], *, is_module: bool) -> Callable[[], object]:
    """Check that the program exists, and return the function that runs it as `__main__`."""
    target = program[0]
    sys.argv = list(program)
    if is_module:
        _search_first(Path.cwd())
        package = target.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise UsageError(f"there is no module named {target}.")
        sys.argv[0] = "-m"  # until the module is found
        return functools.partial(_run_module, target, sets_argv=True)
    script = _existing(target)
    if script.is_dir() or zipfile.is_zipfile(script):
        _search_first(Path(os.path.abspath(script)))
        return functools.partial(_run_module, "__main__", sets_argv=False)
    return functools.partial(_execute, script, "__main__")


def load(target: str) -> object:
    """The object at ``module:name`` or ``file.py:name``. A part that ends in ``()`` is called."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"{target} is neither module:name nor file.py:name.")
    script = _existing(source) if source.endswith(".py") else None
    sys.argv = [source]
    try:
        with contextlib.redirect_stdout(sys.stderr):  # the standard output is the report's
            if script:
                # This name skips `if __name__ == "__main__"`. With the module out of
                # `sys.modules`, its functions are still pickled by value, as a script's are.
                module = _execute(script, "__script__")
                del sys.modules["__script__"]
            else:
                _search_first(Path.cwd())
                module = importlib.import_module(source)
    except (Exception, SystemExit) as error:
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
        raise UsageError(f"loading {source} failed with {type(error).__name__}: {error}") from None
    found: object = module
    for part in name.split("."):
        try:
            found = getattr(found, part.removesuffix("()"))
        except AttributeError as error:
            raise UsageError(f"{source} has no {name}: {error}") from None
        if part.endswith("()"):
            found = _called(found, part)
    return found


def _called(factory: Any, name: str) -> object:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return factory()
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise UsageError(f"calling {name} failed with {describe_error(error)}") from None


def _existing(path: str) -> Path:
    if not Path(path).exists():
        raise UsageError(f"{path}: No such file or directory")
    return Path(path)


def _search_first(folder: Path) -> None:
    """Put `folder` first on the import path, in place of the entry made for this command.

    A module there hides any other of its name, such as the standard `statistics`. If we have
    imported that other one, we keep it, and the program no longer finds it in `sys.modules`.
    """
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = str(folder)
    loaded = list(sys.modules)
    ours = loaded[loaded.index("site" if "site" in loaded else "__main__") + 1 :]
    hidden = {name for name in ours if "." not in name and _is_hidden(name)}
    for name in ours:
        if name.partition(".")[0] in hidden:
            del sys.modules[name]


def _is_hidden(name: str) -> bool:
    """Whether importing `name` anew would give the user's module in place of the loaded one."""
    machinery, loaded = importlib.machinery, getattr(sys.modules[name], "__spec__", None)
    if name in ("__main__", "closure_probe") or loaded is None:
        return False
    if machinery.BuiltinImporter.find_spec(name) or machinery.FrozenImporter.find_spec(name):
        return False
    own = machinery.PathFinder.find_spec(name, sys.path[:1])
    return own is not None and own.origin not in (None, loaded.origin)


def _new_module(name: str) -> types.ModuleType:
    """An empty module for a program. It stays in place, for threads and exit handlers."""
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(module).update(__annotations__={})
    return module


def _run_module(name: str, *, sets_argv: bool) -> None:
    _new_module("__main__")
    python_internals.run_as_main(name, sets_argv=sets_argv)


def _execute(script: Path, name: str) -> types.ModuleType:
    """Run a script, or its compiled file, as the module `name`."""
    path, machinery = os.path.abspath(script), importlib.machinery
    _search_first(script.resolve().parent)
    loader: Any = machinery.SourceFileLoader(name, path)
    if script.suffix == ".pyc":
        loader = machinery.SourcelessFileLoader(name, path)
        code = loader.get_code(name)
    else:
        code = compile(script.read_bytes(), path, "exec", dont_inherit=True)
    module = _new_module(name)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    exec(code, vars(module))
    return module
