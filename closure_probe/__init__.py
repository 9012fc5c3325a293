"""Find out what a Ray Tune trainable drags along, and make an oversized one run.

Importing this package loads neither Ray nor torch.
"""

from closure_probe import launch as _launch  # noqa: F401
from closure_probe.api.guards import Guard, guard, install, uninstall
from closure_probe.api.plans import plan_search
from closure_probe.api.portables import portable
from closure_probe.api.probes import probe
from closure_probe.capture.objects.describers import Description, register_describer
from closure_probe.errors import (
    ClosureProbeError,
    ClosureSizeWarning,
    ClosureTooLargeError,
    FormatError,
    UnpicklableCaptureError,
)
from closure_probe.guards.measuring import explain, measure
from closure_probe.legacy import pickles as _legacy_pickles
from closure_probe.predict.plan import Plan
from closure_probe.predict.prediction import Prediction, predict_memory
from closure_probe.repair.rebuilders import register_repair
from closure_probe.report import Diff, Report
from closure_probe.report.changes import Change
from closure_probe.step.trace import Trace, trace_memory
from closure_probe.step.trials import TracedTrial
from closure_probe.tree import Finding, Node
from closure_probe.version import __version__ as __version__

__all__ = [
    "Change",
    "ClosureProbeError",
    "ClosureSizeWarning",
    "ClosureTooLargeError",
    "Description",
    "Diff",
    "Finding",
    "FormatError",
    "Guard",
    "Node",
    "Plan",
    "Prediction",
    "Report",
    "Trace",
    "TracedTrial",
    "UnpicklableCaptureError",
    "explain",
    "guard",
    "install",
    "measure",
    "plan_search",
    "portable",
    "predict_memory",
    "probe",
    "register_describer",
    "register_repair",
    "trace_memory",
    "uninstall",
]

_legacy_pickles.register()
