"""Whose code a file or a module is. Reports, repair and traces all ask here.

Code is a library's if it lies in one of the interpreter's folders, or if an installed distribution
lists its file, as after `pip install --target`. An editable install lists no source file, so that
code stays the user's. So does anything that has no file, such as a notebook's cell.
"""

from __future__ import annotations

import csv
import enum
import functools
import importlib.metadata
import os
import site
import sys
import sysconfig
from pathlib import Path

from closure_probe import shipping

_OUR_FOLDER = Path(__file__).resolve().parents[2]
_GENERATED = ("<frozen ", "<eval_with_key>", f"<{shipping.PREFIX}")
_SITE_FOLDER_NAMES = ("site-packages", "dist-packages")


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    """A package in the interpreter's own folders, which every process like this one finds."""
    ADDED_LIBRARY = enum.auto()
    """A package that is installed anywhere else, so a worker may lack it."""
    RUNTIME = enum.auto()
    """Python itself, code that torch generates, and this package."""


def is_users_file(filename: str) -> bool:
    return of_file(filename) is Author.USER


def is_users_module(name: object) -> bool:
    return of_module(name) is Author.USER


def of_module(name: object) -> Author:
    """Who wrote the module called `name`. One that has no file goes by its package."""
    name = str(name)
    if name == "__main__":
        return Author.USER
    try:
        # Asking a lazy module in the usual way would make it import things.
        names = object.__getattribute__(sys.modules.get(name), "__dict__")
    except AttributeError:
        names = {}
    if type(file := names.get("__file__")) is str and os.path.isabs(file):
        return of_file(file)
    if package := name.rpartition(".")[0]:
        return of_module(package)
    if folder := next(iter(names.get("__path__") or ()), None):
        return of_file(folder)
    is_runtime = name in sys.stdlib_module_names or "__shipped__" in names
    return Author.RUNTIME if is_runtime else Author.USER


@functools.cache
def of_file(filename: str) -> Author:
    """Who wrote a source file, or a package's folder."""
    if filename.startswith("<"):
        return Author.RUNTIME if filename.startswith(_GENERATED) else Author.USER
    # An environment can be a link, and so can each package in it.
    file = Path(os.path.abspath(filename))
    folders = {*file.parents, *file.resolve().parents}
    if _OUR_FOLDER in folders:
        return Author.RUNTIME
    if not folders.isdisjoint(_site_folders()):
        return Author.LIBRARY
    if not folders.isdisjoint(_runtime_folders()):
        return Author.RUNTIME
    is_added = any(
        _is_borrowed_site(folder) or _has_installed(folder, file) for folder in file.parents
    )
    return Author.ADDED_LIBRARY if is_added else Author.USER


def _site_folders() -> set[Path]:
    folders = {*map(sysconfig.get_path, ("purelib", "platlib")), site.getusersitepackages()}
    folders.update(set(site.getsitepackages()) - set(site.PREFIXES))  # Windows lists those too
    return set(map(Path, {*folders, *map(os.path.realpath, folders)}))


def _runtime_folders() -> set[Path]:
    compiled = os.environ.get("TORCHINDUCTOR_CACHE_DIR")  # torch sets it before it writes there
    folders = filter(None, (sysconfig.get_path("stdlib"), compiled))
    return {Path(folder).resolve() for folder in folders}


def _is_borrowed_site(folder: Path) -> bool:
    """Whether `folder` is another environment's site folder, and is on this import path.

    `site` knows only its own interpreter's, and a system's packages often have no list of files.
    """
    return folder.name in _SITE_FOLDER_NAMES and folder in map(Path, map(os.path.abspath, sys.path))


def _has_installed(folder: Path, file: Path) -> bool:
    """Whether a distribution that is installed in `folder` has put `file` there."""
    try:
        changed_ns = folder.stat().st_mtime_ns
    except OSError:
        return False
    return file.relative_to(folder).as_posix() in _installed_in(folder, changed_ns)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: Path, _changed_ns: int) -> frozenset[str]:
    """The files that the distributions in `folder` have recorded, and their top folders."""
    found = importlib.metadata.distributions(path=[str(folder)])
    records = ((distribution.read_text("RECORD") or "").splitlines() for distribution in found)
    files = [row[0] for record in records for row in csv.reader(record) if row]
    return frozenset({*files, *(file.partition("/")[0] for file in files)})
