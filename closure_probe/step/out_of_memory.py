"""Recognise an out-of-memory error, read its message, and attach a report to it."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Sequence

from closure_probe.capture.objects.authors import is_users_file
from closure_probe.compat.names import is_a
from closure_probe.compat.torch_events import LARGEST_SMALL, MemoryRecord
from closure_probe.sizes import parse_size
from closure_probe.step.analysis.allocation_log import FailedAllocation
from closure_probe.step.recording.places import statement_at

_WORDS = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC(ATION)?_FAILED"  # a status of cuBLAS, cuDNN, cuFFT and their like
)
_SIZE = r"([\d.]+) (bytes|[KMGT]i?B)"
_ASKED = re.compile(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}")
_FREE = re.compile(rf"of which {_SIZE} is free")
_CAPACITY = re.compile(rf"total capacity of {_SIZE}")
_OWN = re.compile(rf"this process has {_SIZE}")
_ALLOCATED = re.compile(rf"{_SIZE} is allocated by PyTorch")
_UNUSED = re.compile(rf"{_SIZE} is reserved by PyTorch but unallocated")
_ALLOWED = re.compile(rf"{_SIZE} allowed")
_DEVICE_WORDS = {r"CUDA|HIP|CU[A-Z]+_\w*ALLOC\w+": "cuda", "XPU": "xpu", "MPS": "mps"}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_SMALL_PAGE, _LARGE_PAGE = 2 * 2**20, 20 * 2**20
_USUAL_WASTE, _LARGEST_CONTEXT = 0.02, 2**30


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error` says that memory ran out.

    Torch has an error class for that on most GPUs. Elsewhere only the message tells.
    """
    has_the_words = isinstance(error, RuntimeError) and _WORDS.search(str(error))
    return isinstance(error, MemoryError) or _has_the_type(error) or bool(has_the_words)


def _has_the_type(error: object) -> bool:
    return is_a(error, "torch.cuda.OutOfMemoryError")


def is_caused_by(error: BaseException, failure: FailedAllocation) -> bool:
    """Whether this failed allocation raised `error`.

    The program may have recovered from the failure, and met `error` later on another statement.
    """
    if not (_has_the_type(error) or (isinstance(error, RuntimeError) and asked_bytes(error))):
        return False
    statements = {(file, statement_at(file, line)) for file, line in _lines(error)}
    running = failure.event.running
    return (running.filename, statement_at(*running.line)) in statements


def asked_bytes(error: BaseException) -> int:
    """The bytes asked for, according to the error's message, or 0 if it does not say.

    On a GPU the message gives a whole allocator segment, which can be far more than the tensor.
    """
    return _size_in(error, _ASKED)


def _size_in(error: BaseException, pattern: re.Pattern[str]) -> int:
    match = pattern.search(str(error))
    return parse_size(match[1] + match[2].replace("bytes", "B")) if match else 0


def device_of(error: BaseException, used: Sequence[str]) -> str:
    """Guess which device ran out, for an error whose failed allocation was not recorded.

    `used` lists the devices that the trace saw, the most recently used first.
    """
    words = (
        kind for word, kind in _DEVICE_WORDS.items() if re.search(rf"\b({word})\b", str(error))
    )
    kind = next(words, "")
    if not kind and not _has_the_type(error):
        return "cpu"
    if index := re.search(r"GPU (\d+)", str(error)):
        return f"{kind or 'cuda'}:{index[1]}"
    alike = (device for device in used if device != "cpu" and device.startswith(kind))
    return next(alike, f"{kind or 'cuda'}:0")


def is_fragmentation(error: BaseException, failure: MemoryRecord) -> bool:
    """Whether a CUDA allocation failed only because the free memory was in small pieces."""
    settings = "".join(os.getenv(name, "") for name in _ALLOCATOR_SETTINGS).replace(" ", "")
    if not failure.device.startswith("cuda") or "expandable_segments:True" in settings:
        return False
    unused = failure.reserved - failure.total
    # Even an expandable segment grows by whole pages, so less than a page is of no use.
    page = _LARGE_PAGE if failure.size > LARGEST_SMALL else _SMALL_PAGE
    fits = 0 < failure.size <= unused + _obtainable(error, failure) // page * page
    return fits and unused > failure.reserved * _USUAL_WASTE


def room_left(error: BaseException, failure: MemoryRecord) -> int:
    """What was reserved and unused, and what more the process could have reserved."""
    return failure.reserved - failure.total + _obtainable(error, failure)


def _obtainable(error: BaseException, failure: MemoryRecord) -> int:
    """What the device had free, as far as the process's cap allowed."""
    free = _size_in(error, _FREE)
    if allowed := _size_in(error, _ALLOWED):
        return max(min(free, allowed - failure.reserved), 0)
    return free


def held_by_others(error: BaseException, device: str) -> int:
    """What other processes have of a GPU that ran out, or 0 unless that is much."""
    if not (device.startswith("cuda") and (capacity := _size_in(error, _CAPACITY))):
        return 0
    # In a container torch cannot tell which of the card's processes is this one.
    own = _size_in(error, _OWN) or _size_in(error, _ALLOCATED) + _size_in(error, _UNUSED)
    own = own or sys.modules["torch"].cuda.memory_reserved(device)
    others = capacity - _size_in(error, _FREE) - own
    context = 0 if _OWN.search(str(error)) else _LARGEST_CONTEXT
    return others if others > max(capacity / 10, context) else 0


def binding_cap(error: BaseException) -> int:
    """The cap from `set_per_process_memory_fraction`, if the device itself had room. Or 0."""
    return _size_in(error, _ALLOWED) if 0 < asked_bytes(error) <= _size_in(error, _FREE) else 0


def _lines(error: BaseException) -> list[tuple[str, int]]:
    return [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]


def users_line(error: BaseException) -> tuple[str, int]:
    """The innermost of the user's lines in the traceback, or else its last line."""
    lines = _lines(error)
    return next((line for line in reversed(lines) if is_users_file(line[0])), lines[-1])


def attach(error: BaseException, report: object) -> None:
    """Set `error.report`, and add its text to the message, so that any log shows it.

    The error keeps its type. One that builds its own message gets a note, from Python 3.11 on.
    """
    vars(error)["report"] = report
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        error.args = (f"{error}\n\n{report}",)
    elif add_note := getattr(error, "add_note", None):
        add_note(str(report))
