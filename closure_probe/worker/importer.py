"""Let a worker import the user's modules that were sent along, where it has none of its own.

They are also unpacked into a folder on `sys.path`, with their data files. A spawned child finds
them there. This process does not import from that folder, because a module's `__file__` should be
the original wherever that exists: programs read and write beside it.
"""

import hashlib
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from closure_probe.shipping import shipped


class Loader(importlib.machinery.SourceFileLoader):
    closure_probe_source = b""

    def get_code(self, name: str) -> Any:
        lines = importlib.util.decode_source(self.closure_probe_source).splitlines(keepends=True)
        linecache.cache[self.path] = len(self.closure_probe_source), None, lines, self.path
        return self.source_to_code(self.closure_probe_source, self.path)


class Importer:
    def __init__(self) -> None:
        self.sent_at: dict[str, int] = {}
        # By module: its source, its file, and the folders of a package.
        self.sources: dict[str, tuple[bytes, str | None, list[str] | None]] = {}
        self.data: dict[str, bytes] = {}  # by their names in the folder
        self.lacking: set[str] = set()
        self.folder = ""

    def add(self, sent_at: Any, sources: Any, data: Any) -> None:
        newer = {n: s for n, s in sources.items() if sent_at[n] >= self.sent_at.get(n, 0)}
        data = {name: content for name, content in data.items() if name.partition("/")[0] in newer}
        known = {**self.sources, **self.data}
        if any(known.get(name, content) != content for name, content in (newer | data).items()):
            # All go, since one may hold what it has imported from another.
            for name in [name for name in sys.modules if name.partition(".")[0] in self.lacking]:
                del sys.modules[name]
        self.sent_at.update((name, sent_at[name]) for name in newer)
        self.sources.update(newer)
        self.data.update(data)
        self.lacking.update(name for name in newer if "." not in name and not _has_own(name))
        if self.lacking:
            self._unpack()

    @property
    def digest(self) -> str:
        contents = repr(sorted(self.sources.items())).encode(), *self.data.values()
        return hashlib.sha256(repr([*map(_hash, contents), *self.data]).encode()).hexdigest()[:32]

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.sources or name.partition(".")[0] not in self.lacking:
            return None
        source, file, folders = self.sources[name]
        unpacked = os.path.join(self.folder, self._file_of(name))
        loader = Loader(name, file if file and os.path.isfile(file) else unpacked)
        loader.closure_probe_source = source
        if folders is not None:
            folders = [*filter(os.path.isdir, folders)] or [os.path.dirname(unpacked)]
        return importlib.util.spec_from_file_location(
            name, loader.path, loader=loader, submodule_search_locations=folders
        )

    def _file_of(self, name: str) -> str:
        return name.replace(".", "/") + (".py" if self.sources[name][2] is None else "/__init__.py")

    def _unpack(self) -> None:
        modules = {self._file_of(n): code for n, (code, file, _) in self.sources.items() if file}
        files = {**self.data, **modules}
        files = {
            n: f for n, f in files.items() if n.split("/")[0].removesuffix(".py") in self.lacking
        }
        folder = _private_folder() / _hash(f"{self.digest} {sorted(self.lacking)}".encode())[:32]
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                for name, contents in files.items():
                    (file := Path(scratch, "new", name)).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(contents)
                try:
                    Path(scratch, "new").rename(folder)
                except OSError:
                    if not folder.is_dir():  # otherwise another worker was first
                        raise
        sys.path[:] = [*(entry for entry in sys.path if entry != self.folder), str(folder)]
        self.folder = str(folder)
        finds_nothing: Any = types.SimpleNamespace(find_spec=lambda *args: None)
        sys.path_importer_cache[self.folder] = finds_nothing
        if self not in sys.meta_path:
            sys.meta_path.append(self)


IMPORTER = Importer()


@shipped
def add_modules(sent_at: Any, sources: Any, data: Any) -> None:
    IMPORTER.add(sent_at, sources, data)


def _has_own(package: str) -> bool:
    if package in sys.modules:
        return True
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None  # any folder looks like a package


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _private_folder() -> Path:
    # Workers share it, so that a thousand trials leave one copy.
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = Path(tempfile.gettempdir(), f"closure_probe_modules_{user}")
    folder.mkdir(0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == user else Path(tempfile.mkdtemp(prefix=folder.name))
