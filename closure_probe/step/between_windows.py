"""Keep a trial's peak exact while nothing follows its lines, and notice when to follow again.

The CPU has no counters, so there the profiler records bare allocations. A GPU's counters cost
nothing, but give only the peak since the process began or the program reset it. They serve while
that peak is no higher than ours, since any new peak of ours must then show in them.
"""

from __future__ import annotations

import sys

from closure_probe.compat.torch_profiler import BareSegment
from closure_probe.step.analysis import census
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.recording.counters import Counters


class Lookout:
    """Keeps one log up to date between its windows."""

    def __init__(self, log: AllocationLog) -> None:
        self.counters, self._log = Counters(), log

    def can_do_with_counters(self) -> bool:
        log = self._log
        readings = self.counters.used(log.devices).items()
        gpus = ((reading, log.add_device(name, reading.at_start)) for name, reading in readings)
        are_telling = [reading.peak <= (gpu.baseline or 0) + gpu.peak for reading, gpu in gpus]
        return log.main_device in dict(readings) and all(are_telling)

    def enter(self, segment: BareSegment | None) -> None:
        """Enter what has happened since the last call. Without a segment, the counters tell."""
        log = self._log
        log.has_paused = True
        if segment is None:
            log.notes.add("The CPU's memory was seen only inside windows.")
        elif segment.on_cpu:
            log.add_device("cpu", 0).pass_over(segment.on_cpu)
        if segment and segment.has_failure:
            log.has_unfollowed_failure = True
        known = {*log.devices, *(segment.fall if segment else ())}
        for name, (at_start, allocated, peak) in self.counters.used(known).items():
            gpu = log.add_device(name, at_start)
            highest = allocated + segment.fall.get(name, 0) if segment else peak
            gpu.jump(allocated - (gpu.baseline or 0), highest - (gpu.baseline or 0))
            log.has_lost_frees = True

    def check(self) -> None:
        """Tell the log's windows how things stand."""
        main = self._log.devices.get(self._log.main_device)
        if main and self._log.windows:
            if is_news := main.peak > main.checked_peak * 1.02:
                main.checked_peak = main.peak
            has_grad = sys.modules["torch"].is_grad_enabled()
            self._log.windows.on_check(
                has_grad=has_grad, has_missed_peak=main.has_missed_peak, is_new_peak=is_news
            )

    def catch_up(self) -> None:
        """Before following again, end the allocations that were freed unseen."""
        if self._log.has_lost_frees:
            self._log.has_lost_frees, alive = False, census.take()
            for device_log in self._log.devices.values():
                device_log.keep_only(alive)
