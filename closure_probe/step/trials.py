"""Trace memory inside Tune's trials, and what a traced trial leaves for the driver."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.compat import torch_profiler
from closure_probe.display import counted
from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.step import packing
from closure_probe.step.analysis import census
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.findings import is_leak
from closure_probe.step.findings.piles import LEFT_CODE
from closure_probe.step.packing import Resources
from closure_probe.step.recording.windows import Windows
from closure_probe.step.summary import summarise
from closure_probe.step.trace import Trace, explaining_out_of_memory, require_torch
from closure_probe.tree import Finding

_PATIENCE_SECONDS, _MOST_NAMED, _NOTABLE_BYTES = 2, 5, 2**20


@dataclass(frozen=True)
class TracedTrial:
    trial_id: str
    config: dict[str, Any] = field(repr=False)
    peak_bytes: int
    ran_out: bool
    trace: Trace = field(repr=False)


class Outcome(NamedTuple):
    """What a worker leaves for the driver."""

    trace: Trace
    card_bytes: int | None
    workers: Sequence[tuple[str, Outcome]] = ()
    """Those of the Train workers that it ran, each with its name."""


class Tracer:
    """Traces each call of one trial's code.

    They all record into one allocation log, since memory that one step keeps may fail a later step.
    """

    def __init__(self, own_file: str | None, *, is_reused: bool = False) -> None:
        """`is_reused` says that this process has run a trial before."""
        require_torch("trace_memory=True")
        torch_profiler.TRACING.works()  # a trial shows no gaps, so this warns in their place
        self._log, self._own_file = AllocationLog(windows=Windows()), own_file
        self._running, self._inherited = threading.RLock(), census.take() if is_reused else {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._running, explaining_out_of_memory(self._log, self._own_file):
            yield

    def outcome(self, trainable: object = None) -> Outcome:
        """A function's thread gets a moment to end first."""
        if self._running.acquire(timeout=_PATIENCE_SECONDS):
            self._running.release()
        usage = self._log.explanation or summarise(self._log)
        if self._inherited and not usage.failure:
            left = tuple(self._left_behind({id(trainable): paths.SELF}))
            usage = dataclasses.replace(usage, findings=left + usage.findings)
        return Outcome(Trace(usage), packing.card_bytes_of(usage.devices[0].device))

    def _left_behind(self, variables: dict[int, Path]) -> Iterator[Finding]:
        """Find the holders that have tensors from this trial, and still those of earlier ones."""
        now = census.take()
        old = {address: one for address, one in now.items() if self._inherited.get(address) == one}
        new = {address: one for address, one in now.items() if address not in old}
        if min(sum(one.size for one in part.values()) for part in (old, new)) < _NOTABLE_BYTES:
            return
        before = {stock[:2]: stock.size for stock in census.stocks(old, {}, variables)}
        for device, holder, size in census.stocks(new, {}, variables):
            if size >= _NOTABLE_BYTES and (earlier := before.get((device, holder))):
                yield Finding(
                    LEFT_CODE,
                    str(holder.path),
                    f"This trial leaves {format_size(size)} on {device} in its actor, held by "
                    f"{holder}. Earlier trials left {format_size(earlier)} there.",
                    "Let go of it when the trial ends, or pass reuse_actors=False.",
                    earlier,
                )


def summary(trials: Sequence[TracedTrial], card_bytes: int | None, resources: Resources) -> str:
    """The range of the peaks, which trials ran out or leak, and how many would share the card."""
    fitted = [trial for trial in trials if trial.peak_bytes and not trial.ran_out]
    peaks = [trial.peak_bytes for trial in fitted]
    failed = [trial for trial in trials if trial.ran_out]
    said = [f"closure_probe traced {counted(len(trials), 'trial')}."]
    if peaks:
        ends = " to ".join(dict.fromkeys(map(format_size, (min(peaks), max(peaks)))))
        said.append(f"Those that fitted peaked at {ends}." if failed else f"The peak was {ends}.")
    if failed:
        said.append(f"Memory ran out in {_named(failed)}.")
    if unseen := [trial for trial in trials if not (trial.peak_bytes or trial.ran_out)]:
        said.append(
            f"The memory of {_named(unseen)} is unseen: it is not torch's, or not in that thread."
        )
    if leaking := [trial for trial in trials if any(map(is_leak, trial.trace.findings))]:
        said.append(f"Memory piles up in {_named(leaking)}: see the traces in guard.trials.")
    on_card = [use for t in fitted for use in t.trace.usage.devices if use.device != "cpu"]
    if on_card and card_bytes:
        need = max(use.peak_bytes + (use.baseline_bytes or 0) for use in on_card)
        said.append(packing.advice(need, card_bytes, resources))
    return " ".join(said)


def _named(trials: Sequence[TracedTrial]) -> str:
    more = f" and {len(trials) - _MOST_NAMED:,} more" if len(trials) > _MOST_NAMED else ""
    return ", ".join(trial.trial_id for trial in trials[:_MOST_NAMED]) + more
