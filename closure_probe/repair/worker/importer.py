# Lets a worker import modules from sources that were sent along.
import importlib.machinery
import linecache
import sys
from typing import Any


class Importer:
    def __init__(self) -> None:
        # By module: its source, its file, and the folders of a package.
        self.closure_probe_sources: dict[str, tuple[str, str | None, list[str] | None]] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.closure_probe_sources:
            return None
        _, file, folders = self.closure_probe_sources[name]
        spec = importlib.machinery.ModuleSpec(name, self, origin=file)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = folders, file is not None
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        source, file, _ = self.closure_probe_sources[module.__name__]
        if file:
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file or module.__name__, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        return self.closure_probe_sources[name][0]


def main(sources: dict[str, Any]) -> None:
    # It comes last, so that a worker that has a module of its own uses that, as on plain Ray.
    importer: Any = next((f for f in sys.meta_path if hasattr(f, "closure_probe_sources")), None)
    if importer is None:
        sys.meta_path.append(importer := Importer())
    known = importer.closure_probe_sources
    if any(known.get(name, source) != source for name, source in sources.items()):
        # An earlier submission sent other code under the same names.
        ours = {n for n in sources if getattr(sys.modules.get(n), "__loader__", None) is importer}
        for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
            del sys.modules[name]
    known.update(sources)
