"""Load the pickles of earlier releases, whose modules had other names and classes fewer fields."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from closure_probe.predict.growth import Growth
from closure_probe.predict.plan import Plan, Request
from closure_probe.predict.prediction import Prediction
from closure_probe.step import trials
from closure_probe.tree import Wording
from closure_probe.usage import DeviceUse, Line, Usage

_FORMER_NAMES = {
    "capture.describers": "capture.objects.describers",
    "capture.describers.description": "capture.objects.describers.description",
    "diffing": "report.changes",
    "explaining": "guards.measuring",
    "guarding": "api.guards",
    "measuring": "guards.measuring",
    "measuring.files": "guards.measuring",
    "measuring.objects": "guards.measuring",
    "probing": "api.probes",
    "report.explanation": "guards.measuring",
    "report.measurement": "guards.measuring",
    "step.growth": "predict.growth",
    "step.predicting": "predict.prediction",
    "step.prediction": "predict.prediction",
    "step.prediction.growth": "predict.growth",
    "step.prediction.search": "predict",
    "step.prediction.search.fitted": "predict.plan",
    "step.prediction.search.keys": "predict.plan",
    "step.prediction.search.plan": "predict.plan",
    "step.tracing": "step.trace",
    "submission": "guards",
    "submission.settings": "settings",
}


def register() -> None:
    """Let `pickle.load` find each module under its former name, and fill in what is missing."""
    for old, new in _FORMER_NAMES.items():
        sys.modules[f"closure_probe.{old}"] = importlib.import_module(f"closure_probe.{new}")
    vars(trials)["tracer"] = trials.Tracer  # stored experiments import it by this name
    loaders = {
        DeviceUse: _load_with_defaults,
        Usage: _load_with_defaults,
        Wording: _load_with_defaults,
        Line: _load_with_defaults,
        Growth: _load_growth,
        Prediction: _load_prediction,
        Plan: _load_plan,
    }
    for cls, load in loaders.items():
        cls.__setstate__ = load  # type: ignore[attr-defined]


def _load_with_defaults(obj: Any, values: list[object]) -> None:
    """An earlier release stored only the first few fields."""
    type(obj).__init__(obj, *values)


def _load_growth(growth: Growth, state: dict[str, Any]) -> None:
    """Release 0.1.0 left no part of a budget free."""
    vars(growth).update({"headroom": 0.0, **state})


def _load_prediction(prediction: Prediction, state: dict[str, Any]) -> None:
    """Release 0.1.0 predicted only what the first call adds, and kept no details."""
    vars(prediction).update(state)
    if "_usage" not in state:
        peak = prediction.peak_bytes
        vars(prediction).update(
            _usage=Usage((DeviceUse(prediction.device, peak, parts={"other": peak}),)),
            _extent="besides the model and inputs that make_step builds",
        )


def _load_plan(plan: Plan, state: dict[str, Any]) -> None:
    """Release 0.3.0 did not keep what the trials ask for."""
    vars(plan).update(_request=Request())
    vars(plan).update(state)
