"""Notice a device whose allocator tells the profiler nothing, as `backend:cudaMallocAsync` does.

A trace there would otherwise read as a peak of zero.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Container, Iterator

from closure_probe.compat import torch_profiler
from closure_probe.compat.torch_events import Forms
from closure_probe.compat.torch_sessions import Rivals

_BACKENDS = ("cuda", "xpu")


class Counters:
    """The allocators' own figures at the start of a trace. Reading them starts no device."""

    def __init__(self) -> None:
        self._start = _read()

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
