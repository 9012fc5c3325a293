"""The former names of modules, which pickles from earlier releases still spell out."""

import importlib
import sys

_FORMER_NAMES = {
    "capture.describers": "capture.objects.describers",
    "capture.describers.description": "capture.objects.describers.description",
    "diffing": "report.changes",
    "explaining": "report.explanation",
    "guarding": "api.guards",
    "measuring": "report.measurement",
    "probing": "api.probes",
    "step.growth": "step.prediction.growth",
    "step.predicting": "step.prediction",
    "step.tracing": "step.trace",
}


def register() -> None:
    """Let `pickle.load` find each module under its former name."""
    for old, new in _FORMER_NAMES.items():
        sys.modules[f"closure_probe.{old}"] = importlib.import_module(f"closure_probe.{new}")
