"""When to follow a trial: in a few short windows, between which only its peak is kept.

Cost is counted as *work*, which is the places and allocations that were followed. Each takes some
20 microseconds. A window opens for the start, for the first optimizer steps and for the first
evaluation. If the peak comes between windows, one opens at once, in case memory is still growing.
Others open after twice and three times as many steps, where the next epochs would end.
"""

from __future__ import annotations

import time

_WORK, _MOST_WORK, _STEPS = 12_000, 60_000, 5
_FREE_WORK, _WORK_PER_SECOND = 120_000, 1500


class Windows:
    def __init__(self) -> None:
        self.is_open = True
        self._began = time.monotonic()
        self._work = self._all_work = 0
        self._steps = self._checked_at = self._last_step = 0
        """Optimizer steps: so far, at the latest check, and the last that this window wants."""
        self._planned: dict[int, int] = {}
        """The last step of each window that is to come, by its first."""
        self._has_evaluated = self._was_evaluating = False

    def on_work(self, work: int) -> None:
        self._work, self._all_work = self._work + work, self._all_work + work
        self._checked_at = self._steps
        if self._work > (_MOST_WORK if self._steps < self._last_step else _WORK):
            self.is_open = False

    def on_step(self) -> None:
        self._steps += 1
        if self._steps == 1 or self._steps in self._planned:
            self._open(self._planned.get(self._steps, 0))

    def on_check(self, *, has_grad: bool, has_missed_peak: bool, is_new_peak: bool) -> None:
        """Called now and then between windows. A peak is missed until a window has had its like."""
        first, last, self._checked_at = self._checked_at, self._steps, self._steps
        is_evaluating = not has_grad and first == last > 0
        is_first_evaluation = is_evaluating and self._was_evaluating and not self._has_evaluated
        self._was_evaluating = is_evaluating
        self._has_evaluated |= is_first_evaluation
        if not has_missed_peak:
            self._planned = {}
        elif is_new_peak:
            self._planned = {epochs * first - 1: epochs * last + 2 for epochs in (2, 3)}
        allowed = _FREE_WORK + _WORK_PER_SECOND * (time.monotonic() - self._began)
        if is_first_evaluation or (has_missed_peak and is_new_peak and self._all_work < allowed):
            self._open()

    def _open(self, last_step: int = 0) -> None:
        self.is_open, self._work = True, 0
        self._last_step = last_step or (self._steps and self._steps + _STEPS)
