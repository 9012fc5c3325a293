"""The sources of modules that workers cannot import, with all that those import in turn.

A worker imports them as it would its own. So names lead to the same classes everywhere: in a task's
arguments, in checkpoints, and in an `import` that runs later.
"""

from __future__ import annotations

import contextlib
import dis
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from closure_probe.capture.objects import authors
from closure_probe.capture.objects.authors import Author
from closure_probe.capture.objects.importable import Workers, package_of
from closure_probe.capture.objects.variables import nested_code


class Source(NamedTuple):
    text: str
    file: str | None
    folders: list[str] | None
    """Where a package has its modules."""


class Sources:
    """Collects the sources of the modules that one submission has to take along."""

    def __init__(self, workers: Workers) -> None:
        self.by_module: dict[str, Source] = {}
        self._workers = workers
        self._tried: set[str] = set()

    def add(self, module: str) -> bool:
        """Take `module` along if workers may lack it. Return whether they will then have it."""
        pending = [module]
        for name in pending:
            if name not in self._tried:
                self._tried.add(name)
                if self._may_be_missing(name) and (source := _source_of(name)):
                    self.by_module[name] = source
                    pending += _needed_with(name, source)
        if module in self.by_module:
            self._workers.sent.update(map(package_of, self.by_module))
        return module in self.by_module or not self._may_be_missing(module)

    def _may_be_missing(self, module: str) -> bool:
        package = package_of(module)
        if package in self.by_module:
            return True
        if package in sys.modules:
            return package != "__main__" and not self._workers.find(module)
        if package in sys.stdlib_module_names or (spec := _spec_of(package)) is None:
            return False
        author = authors.of_file(spec.origin or next(iter(spec.submodule_search_locations)))
        return author in (Author.USER, Author.ADDED_LIBRARY) and not self._workers.ask(package)


def imported_by(code: types.CodeType, package: str | None) -> Iterator[str]:
    """All that the `import` statements in `code` may load, whether or not they have run."""
    for part in nested_code(code):
        if "IMPORT_NAME" not in map(dis.opname.__getitem__, part.co_code[::2]):
            continue
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    yield module
                    yield from (f"{module}.{name}" for name in names.argval or ())


def _needed_with(module: str, source: Source) -> Iterator[str]:
    """A module's package, its imports, and the package's other modules that are loaded here."""
    parent = module.rpartition(".")[0]
    if parent:
        yield parent
    else:
        yield from (name for name in sys.modules.copy() if name.startswith(f"{module}."))
    with contextlib.suppress(SyntaxError):  # it fails when it is imported, as it would here
        code = compile(source.text, module, "exec", dont_inherit=True)
        yield from imported_by(code, parent if source.folders is None else module)


def _source_of(module: str) -> Source | None:
    spec = _spec_of(module)
    if spec is None:
        return None
    folders = spec.submodule_search_locations
    folders = None if folders is None else list(folders)
    if folders is not None and spec.origin is None:
        return Source("", None, folders)
    if not str(spec.origin).endswith(".py"):
        return None
    loader = spec.loader
    if not hasattr(loader, "get_source"):
        loader = importlib.machinery.SourceFileLoader(module, spec.origin)
    try:
        return Source(loader.get_source(spec.name), spec.origin, folders)
    except ImportError:
        return None


def _spec_of(module: str) -> Any:
    """Where `module` is, found without importing it or its package."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    parent = module.rpartition(".")[0]
    if not parent:
        return importlib.machinery.PathFinder.find_spec(module)
    folders = getattr(_spec_of(parent), "submodule_search_locations", None)
    with contextlib.suppress(KeyError):  # a folder without __init__.py needs its parent loaded
        return importlib.machinery.PathFinder.find_spec(module, list(folders)) if folders else None
    return None
