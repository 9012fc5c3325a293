"""The former names of modules, which pickles from earlier releases still spell out."""

import importlib
import sys

_FORMER_NAMES = {
    "capture.describers": "capture.objects.describers",
    "capture.describers.description": "capture.objects.describers.description",
    "diffing": "report.changes",
    "explaining": "measuring.files",
    "guarding": "api.guards",
    "probing": "api.probes",
    "report.explanation": "measuring.files",
    "report.measurement": "measuring.objects",
    "step.growth": "step.prediction.growth",
    "step.predicting": "step.prediction",
    "step.tracing": "step.trace",
}


def register() -> None:
    """Let `pickle.load` find each module under its former name."""
    for old, new in _FORMER_NAMES.items():
        sys.modules[f"closure_probe.{old}"] = importlib.import_module(f"closure_probe.{new}")
