"""Pause the garbage collector while measuring.

Our many short-lived objects would set off collections that visit all of the user's objects, and one
of those can take longer than the whole measurement.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_is_paused_by_us = threading.Event()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the collector off inside a `with` statement, if it is on."""
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused_by_us.set()
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused_by_us.clear()


def _resume_in_child() -> None:
    """Turn the collector on in a child that another thread forked during a pause.

    The thread that paused it does not exist in the child, so nothing else would.
    """
    if _is_paused_by_us.is_set():
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
