"""Trace memory inside Tune's trials, and what a traced trial leaves for the driver."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from closure_probe.compat import torch_profiler
from closure_probe.display import counted
from closure_probe.sizes import format_size
from closure_probe.step import packing
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.summary import summarise
from closure_probe.step.trace import Trace, explaining_out_of_memory, require_torch

_PATIENCE_SECONDS, _MOST_NAMED = 2, 5


@dataclass(frozen=True)
class TracedTrial:
    trial_id: str
    config: dict[str, Any] = field(repr=False)
    peak_bytes: int
    ran_out: bool
    trace: Trace = field(repr=False)


class Tracer:
    """Traces each call of one trial's code.

    They all record into one allocation log, since memory that one step keeps may fail a later step.
    """

    def __init__(self, own_file: str | None) -> None:
        require_torch("trace_memory=True")
        torch_profiler.TRACING.works()  # a trial shows no gaps, so this warns in their place
        self._log, self._own_file, self._running = AllocationLog(), own_file, threading.RLock()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._running, explaining_out_of_memory(self._log, self._own_file):
            yield

    def outcome(self) -> tuple[Trace, int | None]:
        """The trace, and the size of its GPU. A function's thread gets a moment to end first."""
        if self._running.acquire(timeout=_PATIENCE_SECONDS):
            self._running.release()
        usage = self._log.explanation or summarise(self._log)
        return Trace(usage), packing.card_bytes_of(usage.devices[0].device)


def summary(trials: Sequence[TracedTrial], card_bytes: int | None) -> str:
    """The range of the peaks, which trials ran out, and how many would share the card."""
    peaks = [trial.peak_bytes for trial in trials if not trial.ran_out]
    failed = [trial.trial_id for trial in trials if trial.ran_out]
    said = [f"closure_probe traced {counted(len(trials), 'trial')}."]
    if peaks:
        ends = " to ".join(dict.fromkeys(map(format_size, (min(peaks), max(peaks)))))
        said.append(f"Those that fitted peaked at {ends}." if failed else f"The peak was {ends}.")
    if failed:
        more = f" and {len(failed) - _MOST_NAMED:,} more" if len(failed) > _MOST_NAMED else ""
        said.append(f"Memory ran out in {', '.join(failed[:_MOST_NAMED])}{more}.")
    if peaks and card_bytes:
        said.append(packing.advice(max(peaks), card_bytes))
    return " ".join(said)
