"""Trace memory inside Tune's trials, to explain an out-of-memory error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from closure_probe.compat import torch_profiler
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.trace import explaining_out_of_memory, require_torch


def tracer(own_file: str | None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Return a function that gives a context manager for each call of a trial's code.

    They all record into one allocation log, since memory that one step keeps may fail a later step.
    """
    require_torch("trace_memory=True")
    torch_profiler.TRACING.works()  # a trial shows no gaps, so this warns in their place
    log = AllocationLog()
    return lambda: explaining_out_of_memory(log, own_file)
