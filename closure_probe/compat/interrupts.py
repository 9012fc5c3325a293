"""Have a thread call a function now and then, and run at full speed in between.

Signals and pending calls reach only the main thread, and a trial runs on another. So a timer thread
arms Python's tracing for one event. From 3.12 on, `sys.monitoring` can do that from any thread.
Before, only a private function of the C API sets another thread's trace function, as debuggers do.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from closure_probe.compat import torch_calls

Ring = Callable[[FrameType], None]

monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12
_UNRESERVED_TOOLS = (4, 3)


def free_tool() -> int | None:
    """A number under which `sys.monitoring` can be used, if this Python has one."""
    tools = _UNRESERVED_TOOLS if monitoring else ()
    return next((tool for tool in tools if monitoring.get_tool(tool) is None), None)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@contextlib.contextmanager
def every(seconds: float, ring: Ring) -> Iterator[None]:
    """During the block, this thread calls `ring` with its running frame about that often.

    It does not while it is in native code, or before Python 3.12 while it is being debugged.
    """
    tool = free_tool()
    if tool is None and (monitoring or sys.gettrace()):
        yield
        return
    alarm = _TraceAlarm(ring) if tool is None else _MonitoringAlarm(ring, tool)
    thread, is_over = threading.get_ident(), threading.Event()

    def tick() -> None:
        while not is_over.wait(seconds) and thread in sys._current_frames():
            alarm.arm(list(stack(sys._current_frames().get(thread))))

    timer = threading.Thread(target=tick, name="closure_probe timer", daemon=True)
    timer.start()
    try:
        yield
    finally:
        if timer.is_alive():  # it is not in a forked child, where it may have left a lock held
            is_over.set()
            timer.join()
        alarm.close()


class _MonitoringAlarm:
    def __init__(self, ring: Ring, tool: int) -> None:
        self._ring, self._tool, self._thread = ring, tool, threading.get_ident()
        self._armed: list[CodeType] = []
        self._events = monitoring.events.LINE, monitoring.events.JUMP
        torch_calls.never_compile(self._on_event.__code__)
        monitoring.use_tool_id(tool, "closure_probe")
        for event in self._events:
            monitoring.register_callback(tool, event, self._on_event)

    def arm(self, frames: list[FrameType]) -> None:
        if not self._armed:
            for frame in frames:
                monitoring.set_local_events(self._tool, frame.f_code, sum(self._events))
                self._armed.append(frame.f_code)

    def _on_event(self, *_: object) -> None:
        if threading.get_ident() == self._thread:
            self._disarm()
            self._ring(sys._getframe(1))

    def _disarm(self) -> None:
        while self._armed:
            monitoring.set_local_events(self._tool, self._armed.pop(), 0)

    def close(self) -> None:
        self._disarm()
        for event in self._events:
            monitoring.register_callback(self._tool, event, None)
        monitoring.free_tool_id(self._tool)


class _TraceAlarm:
    """The C API takes a trace function in C, and an object to pass to it first.

    `PyObject_IsTrue` serves as that function: it calls this object's `__bool__`, and returns 0 or
    an error just as Python expects. A callback made with ctypes could not pass an error on.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring, pointer = ring, ctypes.c_void_p
        torch_calls.never_compile(self.__bool__.__code__)
        self._state = ctypes.PYFUNCTYPE(pointer)(("PyThreadState_Get", ctypes.pythonapi))()
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.py_object)
        self._set_trace = signature(("_PyEval_SetTrace", ctypes.pythonapi))

    def arm(self, frames: list[FrameType]) -> None:
        if frames and not any(frame.f_trace for frame in frames):
            self._set_trace(self._state, ctypes.pythonapi.PyObject_IsTrue, self)

    def __bool__(self) -> bool:
        sys.settrace(None)
        self._ring(sys._getframe(1))
        return False

    def close(self) -> None:
        if id(sys.gettrace()) == id(self):
            sys.settrace(None)
