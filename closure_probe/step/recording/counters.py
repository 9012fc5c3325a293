"""The counters of the GPUs' own allocators, which we only read.

They give the peak between a trial's windows. They also show a device whose allocator tells the
profiler nothing, as `backend:cudaMallocAsync` does. A trace there would otherwise read as zero.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from closure_probe.compat import torch_profiler
from closure_probe.compat.torch_events import Forms
from closure_probe.compat.torch_sessions import Rivals

_BACKENDS = ("cuda", "xpu")


class Reading(NamedTuple):
    at_start: int
    allocated: int
    peak: int
    """Since the process began, or since the program last reset its statistics."""


@contextlib.contextmanager
def before_resets(read: Callable[[], None]) -> Iterator[None]:
    """During the block, call `read` before the program resets a peak that we have not read yet."""
    torch, name = sys.modules["torch"], "reset_peak_memory_stats"

    def reading_first(reset: Any, /, *args: Any, **kwargs: Any) -> Any:
        read()
        return reset(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for module in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.xpu):
            undo.callback(setattr, module, name, reset := getattr(module, name))
            setattr(module, name, functools.partial(reading_first, reset))
        yield


class Counters:
    """The allocators' own figures at the start of a trace. Reading them starts no device."""

    def __init__(self) -> None:
        self._start = _read()

    def used(self, known: Container[str]) -> dict[str, Reading]:
        """The reading of each device that is `known` to be in use, or whose counters have moved."""
        start = collections.defaultdict(lambda: (0, 0), self._start)
        return {
            device: Reading(start[device][0], *now)
            for device, now in _read().items()
            if device in known or now[0] != start[device][0] or now[1] > start[device][1]
        }

    def gaps(self, reported: Container[str], *, is_suspicious: bool) -> Iterator[str]:
        """A sentence for each device that may have been used, and is not among the `reported`.

        `is_suspicious` says that an operator made a tensor, and no allocation was reported for it.
        The tensor may only have been empty, so a device in use is then tested with one byte.
        """
        if backend := _unreporting_backend():
            yield f"CUDA's allocator is {backend}, which reports nothing. Use backend:native."
        for device, (allocated, peak) in _read().items():
            if device in reported:
                continue
            was_allocated, old_peak = self._start.get(device, (0, 0))
            # `reset_peak_memory_stats` brings the peak down to what is allocated.
            has_moved = allocated != was_allocated or peak not in (old_peak, allocated)
            if has_moved or (peak and is_suspicious and not _reports(device)):
                yield f"Memory on {device} is in use, and its allocator reported none of it."


def _read() -> dict[str, tuple[int, int]]:
    if _unreporting_backend():
        return {}  # it may have no counters either
    backends = ((name, getattr(sys.modules["torch"], name)) for name in _BACKENDS)
    return {
        f"{name}:{index}": (backend.memory_allocated(index), backend.max_memory_allocated(index))
        for name, backend in backends
        for index in range(backend.device_count())
    }


def _unreporting_backend() -> str | None:
    cuda = sys.modules["torch"].cuda
    backend = cuda.get_allocator_backend() if cuda.is_initialized() else "native"
    return None if backend == "native" else str(backend)


def _reports(device: str) -> bool:
    """Whether the profiler reports a one-byte test allocation on `device`."""
    if torch_profiler.is_profiling():
        return True  # the trace has a gap for that already
    torch, segment = sys.modules["torch"], torch_profiler.start()
    with contextlib.suppress(RuntimeError):
        torch.empty(1, dtype=torch.uint8, device=device)
    return bool(torch_profiler.stop(segment, Forms(), Rivals()).records)
