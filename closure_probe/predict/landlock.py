"""Have Linux refuse a thread's writes outside some folders, also from native code and subprocesses.

Landlock needs no privileges, and works in containers. It binds the calling thread, and the threads
and processes that this starts later, and cannot be undone. See `man 7 landlock`.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REMOVE_OR_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14


def version() -> int:
    """The kernel's version of Landlock, or 0 if it has none."""
    return max(_call(_CREATE_RULESET, 0, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """This does nothing before version 2, which would refuse any move between two folders."""
    if version() < 2:
        return
    rights = _WRITE | _REMOVE_OR_MAKE | _MOVE | (_TRUNCATE if version() > 2 else 0)
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    try:
        for folder in folders:
            descriptor = os.open(folder, os.O_PATH)
            rule = struct.pack("=Qi", rights, descriptor)
            result = _call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
            _checked(result)
        _checked(_call(_NO_NEW_PRIVILEGES, 1, 0, 0, 0, function="prctl"))
        _checked(_call(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _call(*args: int | bytes, function: str = "syscall") -> int:
    words = (ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args)
    return int(ctypes.CDLL(None, use_errno=True)[function](*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"Landlock failed: {os.strerror(code)}")
    return result
