"""What we need of Python itself that its public API does not offer."""

from __future__ import annotations

import ctypes
import gc
import inspect
import io
import pickle
import runpy
import sys
from types import FrameType
from typing import Any

from closure_probe.bytecode import calls_locals
from closure_probe.compat.names import Feature

# Read a running function's variables without keeping them alive.
#
# Before Python 3.13, `frame.f_locals` leaves a copy of the variables on the frame. A tensor in that
# copy would stay after the program has let go of it.


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's variables. It is empty if the code calls `locals()`, whose dict we would change."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    if calls_locals(code):
        return {}
    copy = frame.f_locals
    found = dict(copy)
    if sys.version_info >= (3, 11):  # 3.10 renews the copy at each traced line
        # Python writes the copy back after a trace function, unless that has been done already.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return found


# Run a module as `python -m` does.
#
# The public `runpy.run_module` takes the module out of `sys.modules` when its code ends, and
# restores `sys.argv`. The program's threads and exit handlers would then find neither.

_RUNPY_NAMES = ("runpy:_run_module_as_main",)
LASTING_MAIN = Feature("keep a module as __main__ for its exit handlers", _RUNPY_NAMES)


def run_as_main(module: str, *, sets_argv: bool) -> None:
    """Run `module` in the namespace of `__main__`. With `sets_argv`, its file is `sys.argv[0]`."""
    if LASTING_MAIN.works():
        runpy._run_module_as_main(module, sets_argv)  # type: ignore[attr-defined]
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def forget_class_lookups() -> None:
    """Python caches what it finds in classes, and so misses a change made to their dicts."""
    ctypes.pythonapi.PyType_ClearCache()


# Whether a semaphore is held. The public way to find out would acquire or release it.

_SEMAPHORE_NAMES = (
    "threading:BoundedSemaphore.release@_value",
    "threading:BoundedSemaphore.release@_initial_value",
)
SEMAPHORES = Feature("tell whether a semaphore is held", _SEMAPHORE_NAMES)


def may_be_held(semaphore: Any) -> bool:
    return not SEMAPHORES.works() or bool(semaphore._value < semaphore._initial_value)


def is_at_zero(semaphore: Any) -> bool:
    return SEMAPHORES.works() and not semaphore._value


# How a file was opened.

_COMPRESSED_NAMES = ("bz2:BZ2File.close@_closefp", "lzma:LZMAFile.close@_closefp")
COMPRESSED = Feature("open a bz2 or xz file again", _COMPRESSED_NAMES)


def owns_its_file(file: Any) -> bool:
    """Whether a compressed file was opened by name, and so begins where that file begins."""
    if hasattr(file, "myfileobj"):
        return file.myfileobj is not None
    return COMPRESSED.works() and bool(file._closefp)


def newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` that a file was opened with. Only the collector is told.

    It lists the decoder, then `newline` unless that is None, then any text that has been decoded.
    """
    parts = [*gc.get_referents(file), None, None]
    at = next(n for n, part in enumerate(parts) if hasattr(part, "getstate"))
    decoder, following, next_but_one = parts[at : at + 3]
    if type(decoder) is not io.IncrementalNewlineDecoder:
        return str(following)
    if following == "" and type(next_but_one) is tuple and file.tell():
        raise pickle.PicklingError("its way of reading newlines cannot be told")
    return "" if following == "" else None


NAMES = (*_RUNPY_NAMES, *_SEMAPHORE_NAMES, *_COMPRESSED_NAMES)
