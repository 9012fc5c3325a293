"""Refuse, before the run starts, CUDA tensors that its trials could not load."""

from __future__ import annotations

from typing import Any

from closure_probe.compat import ray_core, ray_tune
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError
from closure_probe.measuring.examination import Examination


def no_gpu_message(examination: Examination) -> str | None:
    """What to say where a trial has no GPU. None if the trainable needs none."""
    for finding in examination.findings_on_code:
        if finding.code == "cuda-tensor":
            subject = examination.report.subject
            return printable(f"The {subject} has no GPU for {finding.path}. {finding.fix}")
    return None


def check_gpus(granted: float | None, examination: Examination, runtime_env: Any = None) -> None:
    """Raise only where workers are certain to see no GPU. Elsewhere one that has none says so."""
    message = no_gpu_message(examination) if granted == 0 else None
    if message and ray_core.hides_unassigned_gpus(runtime_env):
        raise ClosureProbeError(message, examination.report)


def per_trial(cls: type, resources_per_trial: Any) -> float | None:
    """The GPUs of each trial's own actor, or None if they depend on its config."""
    is_fixed, resources = ray_tune.fixed_resources(cls)
    if not is_fixed:
        return None
    resources = resources or resources_per_trial or {}
    if not isinstance(resources, dict):
        resources = {} if resources.head_bundle_is_empty else resources.bundles[0]
    return float(resources.get("gpu") or resources.get("GPU") or 0)
