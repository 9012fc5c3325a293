"""Recognise an out-of-memory error, and have it carry a report."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Sequence

from closure_probe.capture.objects.authors import is_users_file
from closure_probe.compat.classes import is_a
from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.sizes import parse_size
from closure_probe.step.analysis.allocation_log import FailedAllocation
from closure_probe.step.recording.places import statement_at

_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")
_SIZE = r"([\d.]+) (bytes|[KMGT]i?B)"
_ASKED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
_FREE = re.compile(rf"of which {_SIZE} is free")
_DEVICE_WORDS = {"CUDA": "cuda", "HIP": "cuda", "XPU": "xpu", "MPS": "mps"}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` says that memory ran out.

    Torch has a class for it on most GPUs, and only words elsewhere.
    """
    has_the_words = isinstance(error, RuntimeError) and _WORDS.search(str(error))
    return isinstance(error, MemoryError) or _has_the_type(error) or bool(has_the_words)


def _has_the_type(error: object) -> bool:
    return is_a(error, "torch.cuda.OutOfMemoryError")


def is_caused_by(error: BaseException, failure: FailedAllocation) -> bool:
    """Whether `error` is that of this failed allocation, and not a later one after recovery."""
    if not (_has_the_type(error) or (isinstance(error, RuntimeError) and asked_bytes(error))):
        return False
    statements = {(file, statement_at(file, line)) for file, line in _lines(error)}
    running = failure.event.running
    return (running.filename, statement_at(*running.line)) in statements


def asked_bytes(error: BaseException) -> int:
    """What the message says. On a GPU that is a whole segment, which can be far more."""
    return _size_in(error, _ASKED)


def _size_in(error: BaseException, pattern: re.Pattern[str]) -> int:
    match = pattern.search(str(error))
    return parse_size(match[1] + match[2].replace("bytes", "B")) if match else 0


def device_of(error: BaseException, used: Sequence[str]) -> str:
    """The device of an error that has no failed allocation. `used` has the latest device first."""
    words = (kind for word, kind in _DEVICE_WORDS.items() if re.search(rf"\b{word}\b", str(error)))
    kind = next(words, "")
    if not kind and not _has_the_type(error):
        return "cpu"
    if index := re.search(r"GPU (\d+)", str(error)):
        return f"{kind or 'cuda'}:{index[1]}"
    alike = (device for device in used if device != "cpu" and device.startswith(kind))
    return next(alike, f"{kind or 'cuda'}:0")


def is_fragmentation(error: BaseException, failure: MemoryRecord) -> bool:
    """Whether there was room, had the allocator been able to join its pieces."""
    is_tried = any("expandable_segments:True" in os.getenv(n, "") for n in _ALLOCATOR_SETTINGS)
    room = failure.reserved - failure.total + _size_in(error, _FREE)
    return failure.device.startswith("cuda") and not is_tried and 0 < failure.size <= room


def _lines(error: BaseException) -> list[tuple[str, int]]:
    return [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]


def users_line(error: BaseException) -> tuple[str, int]:
    lines = _lines(error)
    return next((line for line in reversed(lines) if is_users_file(line[0])), lines[-1])


def attach(error: BaseException, report: object) -> None:
    """The text goes into the message, so that any log shows it. The type stays."""
    vars(error)["report"] = report
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        error.args = (f"{error}\n\n{report}",)
    elif add_note := getattr(error, "add_note", None):
        add_note(str(report))
