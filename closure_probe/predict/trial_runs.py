"""One sample run of an unchanged trainable, as far as a whole trial would show anything new.

It usually ends at the second report after every optimizer has stepped, so that it has seen
validation, and has trained again beside whatever that left. Its loaders are shortened. Any other
long loop is cut once its peak is steady, and the run then says what it has not seen.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import dataclasses
import gc
import itertools
import math
import random
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from closure_probe.capture.objects.authors import is_users_file
from closure_probe.capture.objects.wrappers import file_of
from closure_probe.compat import torch_calls
from closure_probe.compat.names import is_a
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.growth import Run
from closure_probe.predict.sample_runs import SampleRun, without_cudnn_search
from closure_probe.predict.sandbox import Sandbox
from closure_probe.predict.short_loops import FEW_BATCHES, Loaders, Loop, Scan
from closure_probe.step import out_of_memory
from closure_probe.step.analysis import holders
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import most_of
from closure_probe.step.open_traces import recorded
from closure_probe.worker.detours import intercepted

_STEPS, _REPORTS = 2, 2
_STEADY_STEPS, _MOST_STEADY_STEPS, _STEADY_SECONDS = 12, 1000, 3
_WORTH_A_HORIZON = 12
_SECONDS_AHEAD = 5


class Enough(BaseException):
    """Ends the trainable. Its own `except Exception` does not catch this."""


class Returned(Enough):
    """Ends the trainable once the part that is planned has returned, such as a worker's loop."""


@dataclasses.dataclass
class Bench:
    """What all sample runs in one worker share."""

    sandbox: Sandbox
    seconds: float
    """The time after which a run that could go on is cut."""
    scans: dict[object, Scan] = dataclasses.field(default_factory=dict)


class Extent(NamedTuple):
    """How far a run goes, unless the trainable returns sooner."""

    reports: float = _REPORTS
    horizon: int | None = None
    """A number of optimizer steps."""
    looks_ahead: bool = False
    """Whether it goes on for a few seconds after its reports."""


class TrialRun(SampleRun):
    def __init__(
        self, start: Callable[[TrialRun], object], trainable: Any, bench: Bench, extent: Extent
    ) -> None:
        """`start` runs the trainable."""
        self._bench, self._extent, self._own_file = bench, extent, file_of(trainable)
        self.loaders = Loaders(self, bench.scans)
        self.backward_passes = 0
        self.step_times: list[int] = []
        self.report_times: list[int] = []
        self.unseen: str | None = None
        """Why the run ended before the trial would have, if it did."""
        self.usual_end_ns = 0
        """The time of the report at which a run usually ends, if this one got there."""
        self.ended_at: list[tuple[str, int]] = []
        """The user's lines that were running, if the trainable did not return."""
        self.has_returned = self.is_endless = self.wants_cudnn_search = False
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._runs: dict[str, Run] = {}
        self._steady_since = self._highest = 0
        """The number of steps at which the peak last rose, and that peak."""
        super().__init__(start, trainable)

    def _run(self, start: Callable[[Any], Any], trainable: Any) -> list[Allocation]:
        _start_afresh()
        captured = (obj for obj, _ in holders.walk([("trainable", trainable)], is_users_file))
        self._steps.update((obj, 0) for obj in captured if is_a(obj, "torch.optim.Optimizer"))
        self._deadline = time.monotonic() + self._bench.seconds
        recording = recorded(self.log, self._own_file)
        with self._hooked(), without_cudnn_search() as wishes, self._ending(), recording:
            start(self)
        if not self.step_times:
            said = "The trainable returned without stepping a torch optimizer."
            if any(loop.is_shortened for loop in self.loaders.loops):
                said += f" A plan ends a loop that has no backward pass in {FEW_BATCHES} batches."
            raise ClosureProbeError(said)
        self.wants_cudnn_search = any(wishes)
        self.device, self._built, self._stepped = self.log.main_device, {}, self._positions()
        return list(self._unrecorded(trainable))

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        torch = sys.modules["torch"]

        def backward(plainly: Any, /, *args: Any, **options: Any) -> Any:
            self.backward_passes += 1
            self.begin()
            return plainly(*args, **options)

        def new_optimizer(plainly: Any, optimizer: Any, /, *args: Any, **options: Any) -> Any:
            self._steps.setdefault(optimizer, 0)
            return plainly(optimizer, *args, **options)

        handlers = {
            torch.autograd.backward: backward,
            torch.optim.Optimizer.__init__: new_optimizer,
            torch.utils.data.DataLoader.__iter__: self.loaders.iterate,
            torch.utils.data.DataLoader.__len__: self.loaders.length,
        }
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._bench.sandbox.reopen)
            for function, handler in handlers.items():
                hooks.enter_context(intercepted(function, handler))
            hooks.enter_context(torch_calls.after_optimizer_steps(self._on_step))
            on_call = torch.nn.modules.module.register_module_forward_pre_hook
            self._until_begun = hooks.enter_context(on_call(lambda *_: self.begin()))
            yield

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """An error after training has begun may be our doing, as when a loader ends early."""
        try:
            yield
            self.has_returned = True
        except Returned:
            self.has_returned = True
        except Enough as error:
            self.ended_at = self._lines_of(error)
        except (Exception, SystemExit) as error:
            if len(self.step_times) < _STEPS or out_of_memory.is_out_of_memory(error):
                raise
            self.ended_at = self._lines_of(error)
            cause = describe_error(error).partition("\n")[0]
            self.unseen = f"a run raised {cause}, and what follows that was not seen"

    def _lines_of(self, error: BaseException) -> list[tuple[str, int]]:
        frames = traceback.walk_tb(error.__traceback__)
        return [(frame.f_code.co_filename, line) for frame, line in frames if self.is_users(frame)]

    # What the running trainable tells

    def begin(self) -> None:
        self._until_begun.remove()
        self._bench.sandbox.close()

    def is_users(self, frame: FrameType) -> bool:
        filename = frame.f_code.co_filename
        return is_users_file(filename) or filename == self._own_file

    def on_report(self, *_: object, **__: object) -> None:
        if self.step_times and all(self._steps.values()):
            self.report_times.append(time.perf_counter_ns())
        reports, extent = len(self.report_times), self._extent
        if reports < _REPORTS or min(self._steps.values(), default=_STEPS) < _STEPS:
            return
        if extent.looks_ahead and not self.usual_end_ns:
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AHEAD)
        self.usual_end_ns = self.usual_end_ns or self.report_times[-1]
        if self._has_looked_ahead if extent.looks_ahead else reports >= extent.reports:
            raise Enough

    @property
    def _has_looked_ahead(self) -> bool:
        count = max(len(self.step_times), len(self.report_times))
        return count >= _MOST_STEADY_STEPS or time.monotonic() > self._deadline

    def _on_step(self, optimizer: Any) -> None:
        self.begin()
        self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        self.step_times.append(time.perf_counter_ns())
        if len(self.step_times) >= (self._extent.horizon or math.inf):
            raise Enough
        is_late = time.monotonic() > self._deadline and len(self.step_times) >= _STEPS
        if is_late or (not self.usual_end_ns and self._has_become_steady()):
            idle = [type(known).__name__ for known, count in self._steps.items() if not count]
            missed = f"a step of its {idle[0]}" if idle else "a report or the end of the trial"
            self.is_endless = True
            self.unseen = (
                f"a run was cut after {len(self.step_times):,} steps, before {missed}, so what "
                "comes later, such as validation, was not seen"
            )
            raise Enough

    def _has_become_steady(self) -> bool:
        """Note the peak after a step. Say whether it has not risen for a good while."""
        if (peak := sum(log.peak for log in self.log.devices.values())) > self._highest * 1.02:
            self._highest, self._steady_since = peak, len(self.step_times) - 1
        steps = len(self.step_times) - self._steady_since
        seconds = (self.step_times[-1] - self.step_times[self._steady_since]) / 1e9
        return steps >= _MOST_STEADY_STEPS or (steps >= _STEADY_STEPS and seconds > _STEADY_SECONDS)

    # What the run has shown

    def on(self, device: str) -> Run:
        """This run's allocations, without the steps that only repeat earlier ones."""
        if device not in self._runs:
            self._runs[device] = self._without_repeats(super().on(device))
        return self._runs[device]

    def with_repeats(self) -> Run:
        return super().on(self.device)

    def _without_repeats(self, run: Run) -> Run:
        if len(self.step_times) <= _STEPS + 2:
            return run
        kept = self._telling_steps(run.allocations)
        kept = sorted(
            {*kept, *(n - 1 for n in kept), len(self.step_times) - 1, len(self.step_times)}
        )

        def is_kept(allocation: Allocation) -> bool:
            last = self._step_at(allocation.end.time_ns) if allocation.end else math.inf
            return kept[bisect.bisect_left(kept, self._step_at(allocation.event.time_ns))] <= last

        shorter = list(filter(is_kept, run.allocations))
        is_alike = most_of(shorter) >= run.peak * 0.99
        return Run(shorter, run.built, run.stepped, is_rounded=run.is_rounded) if is_alike else run

    def _step_at(self, time_ns: int) -> int:
        return bisect.bisect(self.step_times, time_ns)

    def _telling_steps(self, allocations: Sequence[Allocation]) -> list[int]:
        """The steps that do what no two before them did, or that do it with more memory."""
        steps = collections.defaultdict(list)
        for allocation in allocations:
            steps[self._step_at(allocation.event.time_ns)].append(allocation)
        seen: dict[object, list[int]] = collections.defaultdict(list)
        telling = []
        for number, made in sorted(steps.items()):
            sizes = seen[frozenset(allocation.maker for allocation in made)]
            if len(sizes) < 2 or total(made) > max(sizes) * 1.02:
                telling.append(number)
            sizes.append(total(made))
        return telling

    @property
    def horizon(self) -> int | None:
        """After how many steps a like run has nothing more to show, if that saves much."""
        allocations = self.with_repeats().allocations
        if self.is_endless:
            first_made = {a.maker: a.event.time_ns for a in reversed(allocations)}
            return self._step_at(max(first_made.values())) + _STEPS
        needed, count = (
            max(self._telling_steps(allocations), default=0) + _STEPS,
            len(self.step_times),
        )
        if count < needed + _WORTH_A_HORIZON or self.unseen:
            return None
        early, late = (total(live_at(allocations, self.step_times[n - 1])) for n in (needed, count))
        return needed if late <= early * 1.01 else None

    def has_trained_in(self, loop: Loop) -> bool:
        return bool(loop.times) and self._step_at(loop.times[0]) < self._step_at(loop.times[-1])

    def kept_for_each_batch(self, loop: Loop, run: Run) -> int:
        """What each of a loop's first passes has made that is still there when the loop ends."""
        end, later = loop.times[-1], self.step_times[self._step_at(loop.times[-1]) :]
        if self.has_trained_in(loop) and later and len(loop.times) == len(loop.sizes):
            end = later[0]  # it was left after its last batch, which a library may have read ahead
        kept = [a for a in run.allocations if not (a.end and a.end.time_ns <= end)]
        passes = itertools.pairwise(loop.times[:FEW_BATCHES])
        return min(
            total(a for a in kept if first <= a.event.time_ns < last) for first, last in passes
        )

    def host_bytes(self, run: Run) -> int:
        """The part of a run on the CPU that is its loaders' datasets, and would not be on a GPU."""
        if self.device != "cpu":
            return 0
        first = self.step_times[0]
        lasting = (
            a
            for a in run.allocations
            if a.event.time_ns < first and not (a.end and a.end.time_ns < self.step_times[-1])
        )
        return total(
            allocation for allocation in lasting if allocation.address in self.loaders.in_datasets
        )


def live_at(allocations: Sequence[Allocation], time_ns: int) -> Iterator[Allocation]:
    return (
        a
        for a in allocations
        if a.event.time_ns <= time_ns and not (a.end and a.end.time_ns <= time_ns)
    )


def _start_afresh() -> None:
    """Have two runs of one config allocate alike, so that any difference is the config's."""
    torch = sys.modules["torch"]
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
