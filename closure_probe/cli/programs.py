"""Load or start the user's code, as Python itself would."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
        return functools.partial(runpy.run_module, target, run_name="__main__", alter_sys=True)
    script = _existing(target)
    if script.is_dir() or script.suffix in (".zip", ".pyz", ".pyc"):
        return functools.partial(runpy.run_path, target, run_name="__main__")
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
    """Put `folder` first on the import path, in place of the entry made for this command."""
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path[0] = str(folder)


def _execute(script: Path, name: str) -> types.ModuleType:
    """Run a script as the module `name`.

    Unlike `runpy`, this leaves the module in place, for threads and exit handlers that outlast it.
    """
    path = os.path.abspath(script)
    _search_first(script.resolve().parent)
    module = sys.modules[name] = types.ModuleType(name)
    loader = importlib.machinery.SourceFileLoader(name, path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(script.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
