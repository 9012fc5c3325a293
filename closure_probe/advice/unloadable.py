"""`unloadable`: it pickles, but by a name that a worker cannot import."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.entries import Capture
from closure_probe.capture.importable import is_importable
from closure_probe.tree import Finding


def find(capture: Capture) -> Iterator[Finding]:
    graph = capture.graph
    is_found = functools.cache(is_importable)
    imports = {v: module.__name__ for v, module in graph.of_type(types.ModuleType)}
    imports = {v: name for v, name in imports.items() if _is_by_name(capture, v)}
    imports.update(graph.imported)
    for vertex, module in imports.items():
        path = capture.owner(vertex).path
        if module == "__main__":
            yield _in_main(path, graph.objects[vertex])
        elif not is_found(module):
            yield Finding(
                "unloadable",
                path,
                f"It is pickled by name, and its module {module!r} is on no import path.",
                "Install the module on the workers, or send its code along with "
                f"ray.cloudpickle.register_pickle_by_value(sys.modules[{module!r}]).",
            )


def _is_by_name(capture: Capture, vertex: int) -> bool:
    """Whether a module is pickled as its name alone.

    One that travels by value has its contents too.
    """
    reduction = capture.graph.reductions.get(id(capture.graph.objects[vertex]))
    return reduction is not None and len(reduction[1]) == 1


def _in_main(path: str, obj: Any) -> Finding:
    fix = "Move it into a module that the workers can import"
    if hasattr(type(obj), "cache_info"):
        fix += ", or apply the cache inside the trainable"
    message = "It is pickled by its name in __main__, and a worker's __main__ is not your script."
    return Finding("unloadable", path, message, f"{fix}.")
