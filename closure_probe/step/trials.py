"""Trace memory inside Tune's trials, to explain an out-of-memory error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.trace import explaining_out_of_memory, require_torch


def tracer(own_file: str | None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Make blocks that share one ledger, since what one step keeps may fail a later one."""
    require_torch("trace_memory=True")
    log = AllocationLog()
    return lambda: explaining_out_of_memory(log, own_file)
