"""Read a running function's variables without keeping them alive.

Before Python 3.13, `frame.f_locals` leaves a copy of the variables on the frame. A tensor in that
copy would stay after the program has let go of it.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. It is empty if the code calls `locals()`, whose dict we would change."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if _calls_locals(code):
        return {}
    copy = frame.f_locals
    found = dict(copy)
    if sys.version_info >= (3, 11):  # 3.10 renews the copy at each traced line
        # Python writes the copy back after a trace function, unless that has been done already.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return found


@functools.lru_cache(maxsize=256)
def _calls_locals(code: CodeType) -> bool:
    steps = dis.get_instructions(code) if "locals" in code.co_names else ()
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "locals" for step in steps)
