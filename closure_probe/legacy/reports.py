"""Give the reports of release 0.1.0 the wording that they were saved without."""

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
    route = next((known for known in _ROUTES if known.subject == report.subject), None)
    if route is None:
        return report.wording or Wording(_OF_FILES if report.subject == "file" else "", "")
    remedy = f"To make it smaller, load the data above inside the {route.code}."
    wording = report.wording or Wording(route.context, remedy)
    if wording.maps is not None:
        return wording
    return dataclasses.replace(wording, maps=route.maps and wording.context == route.context)
