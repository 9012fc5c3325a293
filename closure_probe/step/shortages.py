"""Recognise an out-of-memory error, and have it carry a report."""

from __future__ import annotations

import re
import traceback

from closure_probe.sizes import parse_size
from closure_probe.step.places import is_users

_WORDS = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc")
_ASKED = re.compile(r"(?:[Tt]ried|Unable) to allocate ([\d.]+) (bytes|[KMGT]iB)")


def is_shortage(error: BaseException | None) -> bool:
    """Whether `error` says that memory ran out.

    Torch has a class for it on a GPU, and only words on the CPU.
    """
    is_torchs = isinstance(error, RuntimeError) and _WORDS.search(str(error))
    return isinstance(error, MemoryError) or bool(is_torchs)


def asked_bytes(error: BaseException) -> int:
    match = _ASKED.search(str(error))
    return parse_size(match[1] + match[2].replace("bytes", "B")) if match else 0


def device_of(error: BaseException) -> str:
    if "CUDA" not in str(error):
        return "cpu"
    index = re.search(r"GPU (\d+)", str(error))
    return f"cuda:{index[1] if index else 0}"


def users_line(error: BaseException) -> tuple[str, int]:
    lines = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return next((line for line in reversed(lines) if is_users(line[0])), lines[-1])


def attach(error: BaseException, report: object) -> None:
    """The text goes into the message, so that any log shows it. The type stays."""
    vars(error)["report"] = report
    if type(error).__str__ is BaseException.__str__ and len(error.args) <= 1:
        error.args = (f"{error}\n\n{report}",)
    elif add_note := getattr(error, "add_note", None):
        add_note(str(report))
