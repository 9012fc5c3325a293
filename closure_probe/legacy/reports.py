"""Read what release 0.1.0 saved: paths in its spelling, and reports without their wording.

Those paths exist only as text, in users' files and code, and so are compared as text.
"""

from __future__ import annotations

from closure_probe.tree import Measurement

CONTEXTS = {
    "task": "Ray's limit for a task's function is {limit}.",
    "actor": "Ray's limit for an actor's class is {limit}.",
    "training loop": "Ray Train sets no limit, and each worker loads a copy.",
    "map function": "Ray Data sets no limit, and each worker loads a copy.",
    "deployment": "Ray Serve sets no limit, and its controller and each replica hold a copy.",
}
"""The line under the headline, by subject. That release did not save it with a report."""


def current_path(report: Measurement, path: str) -> str:
    """`path` as `report` spells it, which for most paths is as it always was."""
    moved = (new + path[len(old) :] for old, new in report.renamed if _begins(path, old))
    return next(moved, path)


def former_paths(report: Measurement, path: str) -> list[str]:
    return [old + path[len(new) :] for old, new in report.renamed if _begins(path, new)]


def _begins(path: str, start: str) -> bool:
    return path == start or path.startswith((f"{start}.", f"{start}["))
