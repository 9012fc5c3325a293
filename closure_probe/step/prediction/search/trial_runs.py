"""One sample run of an unchanged trainable, which is stopped after its second optimizer step."""

from __future__ import annotations

import collections
import contextlib
import gc
import random
import sys
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.wrappers import file_of
from closure_probe.errors import ClosureProbeError
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.open_traces import recorded
from closure_probe.step.prediction.sample_runs import SampleRun, without_cudnn_search
from closure_probe.step.summary import main_device

_STEPS, _MOST_STEPS = 2, 10


class _Enough(BaseException):
    """Ends the trainable. Its own `except Exception` does not catch this."""


class TrialRun(SampleRun):
    """Takes a function that runs the trainable, and the trainable, in place of step and size."""

    def _run(self, start: Callable[[Any], Any], trainable: Any) -> list[Allocation]:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        steps = collections.Counter[int]()

        def count(optimizer: object, *_: Any) -> None:
            steps[id(optimizer)] += 1
            if min(steps.values()) >= _STEPS or steps.total() >= _MOST_STEPS:
                raise _Enough

        _start_afresh()
        with (
            register_optimizer_step_post_hook(count),
            without_cudnn_search(),
            contextlib.suppress(_Enough),
            recorded(self.log, file_of(trainable)),
        ):
            start(trainable)
        if not steps:
            raise ClosureProbeError("The trainable returned without stepping a torch optimizer.")
        self.device, self._built, self._stepped = main_device(self.log), {}, self._positions()
        return list(self._unrecorded(trainable))


def _start_afresh() -> None:
    """Have two runs of one config allocate alike, so that any difference is the config's."""
    torch = sys.modules["torch"]
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
