"""Find out what a Ray Tune trainable drags along, and make an oversized one run.

Importing this package loads neither Ray nor torch.
"""

from closure_probe.capture.describers import Description, register_describer
from closure_probe.errors import (
    ClosureProbeError,
    ClosureSizeWarning,
    ClosureTooLargeError,
    UnpicklableCaptureError,
)
from closure_probe.guarding import Guard, guard, install, uninstall
from closure_probe.measuring import measure
from closure_probe.probing import probe
from closure_probe.report import Report
from closure_probe.tree import Finding, Node

__all__ = [
    "ClosureProbeError",
    "ClosureSizeWarning",
    "ClosureTooLargeError",
    "Description",
    "Finding",
    "Guard",
    "Node",
    "Report",
    "UnpicklableCaptureError",
    "guard",
    "install",
    "measure",
    "probe",
    "register_describer",
    "uninstall",
]
