"""Read what release 0.1.0 saved: paths in its spelling, and reports without their wording.

Those paths exist only as text, in users' files and code, and so are compared as text.
"""

from __future__ import annotations

import dataclasses

from closure_probe import routes
from closure_probe.tree import Measurement, Wording

_ROUTES = (
    *(routes.TRAINABLE, routes.TASK, routes.ACTOR),
    *(routes.TRAINING_LOOP, routes.MAP_FUNCTION, routes.DEPLOYMENT),
)
_OF_FILES = "Nothing in it was run. Its paths start at obj."


def wording_of(report: Measurement) -> Wording:
    """The report's wording. What it was saved without is taken from its subject."""
    route = next((each for each in _ROUTES if each.subject == report.subject), None)
    if route is None:
        return report.wording or Wording(_OF_FILES * (report.subject == "file"), "")
    remedy = f"To make it smaller, load the data above inside the {route.code}."
    wording = report.wording or Wording(route.context, remedy)
    if wording.maps is not None:
        return wording
    return dataclasses.replace(wording, maps=route.maps and wording.context == route.context)


def current_path(report: Measurement, path: str) -> str:
    """`path` as `report` spells it, which for most paths is as it always was."""
    moved = (new + path[len(old) :] for old, new in report.renamed if _begins(path, old))
    return next(moved, path)


def former_paths(report: Measurement, path: str) -> list[str]:
    return [old + path[len(new) :] for old, new in report.renamed if _begins(path, new)]


def _begins(path: str, start: str) -> bool:
    return path == start or path.startswith((f"{start}.", f"{start}["))
