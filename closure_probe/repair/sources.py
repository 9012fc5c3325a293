"""The sources of the modules that a submission takes along, with all that those import in turn.

A module goes along if workers lack it. A module of the user's also goes if they seem to have it,
since a node that joins later may not. A worker imports it only if it has none of its own, and then
as it would its own. So names lead to the same classes everywhere: in a task's arguments, in
checkpoints, and in an `import` that runs later.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from closure_probe.bytecode import modules_imported
from closure_probe.capture.objects import authors
from closure_probe.capture.objects.authors import Author
from closure_probe.capture.objects.importable import Workers, changed_since_import, package_of

K = TypeVar("K")

MOST_DATA_BYTES = 5 * 10**6
"""How much one submission takes along of its packages' data files."""

_LARGEST_SPARE_PACKAGE = 5 * 10**6
_MOST_FILES = 5000


class Source(NamedTuple):
    code: bytes
    file: str | None
    folders: list[str] | None
    """Where a package has its modules."""


class Sources:
    """Collects the sources of the modules that one submission has to take along."""

    def __init__(self, workers: Workers) -> None:
        self.by_module: dict[str, Source] = {}
        self.missing: set[str] = set()
        """The packages among them that workers are not known to have."""
        self._workers = workers
        self._tried: set[str] = set()

    def add(self, module: str) -> bool:
        """Take `module` along if workers may lack it. Return whether it now goes along."""
        pending = [module]
        for name in pending:
            if name in self._tried:
                continue
            self._tried.add(name)
            package = package_of(name)
            is_missing = package not in self.by_module and self._is_missing(name)
            is_wanted = is_missing or package in self.by_module or self._is_spare(package)
            if is_wanted and (source := _source_of(name)):
                self.by_module[name] = source
                if is_missing:
                    self.missing.add(package)
                pending += self._needed_with(name, source)
        self._workers.sent.update(map(package_of, self.by_module))
        return module in self.by_module

    def as_plain_data(self) -> tuple[Any, ...]:
        """The arguments of the worker's `importer.add_modules`."""
        sources = {name: tuple(source) for name, source in self.by_module.items()}
        data = {name: file.read_bytes() for name, file in self._data_files[0].items()}
        return dict.fromkeys(sources, time.time_ns()), sources, data

    def differences(self) -> Iterator[tuple[str, str]]:
        """Each missing module that a worker will not have as it is here, and how it differs."""
        for name in self.by_module:
            module = sys.modules.get(name) if package_of(name) in self.missing else None
            if module and (changed := changed_since_import(module)):
                yield name, f"is imported afresh, without your changes to {', '.join(changed)}"
        for package in sorted(self.missing):
            if left := [name for name in self._data_files[1] if name.startswith(f"{package}/")]:
                files = f"{left[0]} and {len(left) - 1:,} more" if len(left) > 1 else left[0]
                yield package, f"lacks {files}, unless it runs on this machine"

    @functools.cached_property
    def _data_files(self) -> tuple[dict[str, Path], list[str]]:
        """The packages' other files, by relative name: the smallest ones that fit, and the rest."""
        found = {
            f"{package}/{file.relative_to(folder).as_posix()}": file
            for package, source in self.by_module.items()
            if "." not in package
            for folder in source.folders or ()
            for file in itertools.islice(_files_in(folder), _MOST_FILES)
        }
        sent = {source.file for source in self.by_module.values()}
        sizes = {name: file.stat().st_size for name, file in found.items() if str(file) not in sent}
        names = sorted(sizes, key=sizes.__getitem__)
        fitting = bisect.bisect(
            [*itertools.accumulate(map(sizes.__getitem__, names))], MOST_DATA_BYTES
        )
        return {name: found[name] for name in names[:fitting]}, names[fitting:]

    def _is_missing(self, module: str) -> bool:
        package = package_of(module)
        if package in sys.modules:
            return package != "__main__" and not self._workers.find(module)
        may_lack = _author_of(package) in (Author.USER, Author.ADDED_LIBRARY)
        return may_lack and not self._workers.ask(package)

    def _is_spare(self, package: str) -> bool:
        """Whether to send a package that workers seem to have. Not if it is library-sized."""
        if (
            not self._workers.are_real
            or package == "__main__"
            or _author_of(package) is not Author.USER
        ):
            return False
        files = (getattr(_spec_of(name), "origin", None) or "" for name in self._loaded[package])
        return sum(map(os.path.getsize, filter(os.path.isfile, files))) <= _LARGEST_SPARE_PACKAGE

    def _needed_with(self, module: str, source: Source) -> Iterator[str]:
        """A module's package, its imports, and the loaded modules that it could import by name."""
        if parent := module.rpartition(".")[0]:
            yield parent
        else:
            yield from self._loaded[module]
            yield from self._users_packages[_folder_of(module)]
        yield from _imports_in(source.code, parent if source.folders is None else module)

    @functools.cached_property
    def _loaded(self) -> defaultdict[str, list[str]]:
        """The names of the loaded modules, by package."""
        return _grouped(sys.modules.copy(), package_of)

    @functools.cached_property
    def _users_packages(self) -> defaultdict[str | None, list[str]]:
        """The user's loaded packages and top-level modules, by the folder that they lie in."""
        return _grouped(filter(authors.is_users_module, self._loaded), _folder_of)


def _grouped(names: Iterable[str], key: Callable[[str], K]) -> defaultdict[K, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _author_of(package: str) -> Author | None:
    """Whose a package is, whether or not it is loaded. None if there is no such package."""
    if package in sys.modules:
        return authors.of_module(package)
    if package in sys.stdlib_module_names or (spec := _spec_of(package)) is None:
        return None
    return authors.of_file(spec.origin or next(iter(spec.submodule_search_locations)))


def _files_in(folder: str) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))


@functools.lru_cache(maxsize=1024)
def _imports_in(source: bytes, package: str) -> tuple[str, ...]:
    try:
        return tuple(modules_imported(compile(source, "", "exec", dont_inherit=True), package))
    except SyntaxError:  # it fails when it is imported, as it would here
        return ()


def _folder_of(package: str) -> str | None:
    """The folder on the import path in which a loaded package or top-level module lies."""
    spec = _spec_of(package)
    places = getattr(spec, "submodule_search_locations", None) or [getattr(spec, "origin", None)]
    return next((os.path.dirname(place) for place in places if place), None)


def _source_of(module: str) -> Source | None:
    spec = _spec_of(module)
    if spec is None:
        return None
    folders = spec.submodule_search_locations
    folders = None if folders is None else list(folders)
    if folders is not None and spec.origin is None:
        return Source(b"", None, folders)
    if not str(spec.origin).endswith(".py"):
        return None
    try:
        read = getattr(spec.loader, "get_data", None) or (lambda file: Path(file).read_bytes())
        return Source(read(spec.origin), spec.origin, folders)
    except OSError:
        return None


def _spec_of(module: str) -> Any:
    """Where `module` is, found without importing it or its package."""
    if module in sys.modules:
        return inspect.getattr_static(sys.modules[module], "__spec__", None)
    parent = module.rpartition(".")[0]
    if not parent:
        return importlib.machinery.PathFinder.find_spec(module)
    folders = getattr(_spec_of(parent), "submodule_search_locations", None)
    with contextlib.suppress(KeyError):  # a folder without __init__.py needs its parent loaded
        return importlib.machinery.PathFinder.find_spec(module, list(folders)) if folders else None
    return None
