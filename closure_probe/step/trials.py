"""Trace memory inside Tune's trials, to explain an out-of-memory error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from closure_probe.step.analysis.allocation_log import Ledger
from closure_probe.step.trace import explained_shortage, require_torch


def tracer(own_file: str | None) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Make blocks that share one ledger, since what one step keeps may fail a later one."""
    require_torch("trace_memory=True")
    ledger = Ledger()
    return lambda: explained_shortage(ledger, own_file)
