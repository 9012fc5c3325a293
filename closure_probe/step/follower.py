"""Follow one thread through the user's lines and through modules, with Python's trace function.

A torch function mode could label operators too, but torch takes other code paths under one: a
`TransformerEncoder` leaves its fast path, and gives other results.
"""

from __future__ import annotations

import array
import bisect
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from closure_probe.compat import torch_profiler
from closure_probe.step.modules import ModuleNames
from closure_probe.step.places import Call, Place, is_users

_PULSE_NS = 20_000_000
_LONG_LIVED_NS = 500_000_000


class Trail:
    """The places that a thread visited, each with its first time and autograd sequence number."""

    def __init__(self) -> None:
        self.times, self.sequences = array.array("q"), array.array("q")
        self.places: list[Place] = []

    def step_at(self, time_ns: int) -> int:
        return max(bisect.bisect_right(self.times, time_ns) - 1, 0)


class Follower:
    def __init__(
        self, pulse: Callable[[Callable[[], bool]], None], on_other_profiler: Callable[[], None]
    ) -> None:
        """`pulse` is called now and then, with a test of whether no operator is running."""
        self.trail = Trail()
        self.place = Place("<unknown>", 0, None)
        self.modules = ModuleNames()
        self.own_files: set[str] = set()
        """The user's, wherever they are installed."""
        self._pulse, self._on_other_profiler = pulse, on_other_profiler
        self._next_pulse = 0
        self._sequence = torch_profiler.sequence_counter()
        self._module_call = torch_profiler.module_call_code()
        self._profiler_start = torch_profiler.profiler_start_code()
        self._torch_folder = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
        self._displaced: list[tuple[FrameType, Any]] = []
        self._outer_tracer: Any = None
        self._is_on = False
        for method in (self._on_call, self._on_event):
            torch_profiler.never_compile(method.__code__)

    def start(self) -> None:
        self._outer_tracer = sys.gettrace()
        self._displaced = [(frame, frame.f_trace) for frame in self._users_frames(sys._getframe())]
        for frame, _ in self._displaced:
            frame.f_trace = self._on_event
        self._return_to_caller_of(sys._getframe())
        self._is_on = True
        sys.settrace(self._on_call)

    def stop(self) -> None:
        self._is_on = False
        sys.settrace(self._outer_tracer)
        for frame, tracer in self._displaced:
            frame.f_trace = tracer
        self._displaced.clear()

    def take_trail(self) -> Trail:
        self._move(self.place)
        trail, self.trail = self.trail, Trail()
        self._move(self.place)
        return trail

    def is_outside_operators(self, frame: FrameType | None) -> bool:
        """Whether `frame` runs outside any operator and backward pass.

        Python that runs inside one has torch's code beneath it.
        """
        files, folder = (each.f_code.co_filename for each in _stack(frame)), self._torch_folder
        inside = (file.removeprefix(folder) for file in files if file.startswith(folder))
        plain = torch_profiler.PLAIN_CALLERS
        return all(file.replace(os.sep, "/").startswith(plain) for file in inside)

    def _users_frames(self, frame: FrameType | None) -> Iterator[FrameType]:
        return (each for each in _stack(frame) if self._is_users(each.f_code.co_filename))

    def _is_users(self, filename: str) -> bool:
        return is_users(filename) or filename in self.own_files

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code, site = frame.f_code, self.place
        if code is self._module_call:
            frame.f_trace_lines = False
            module = frame.f_locals["self"]
            if not site.module:
                self._check_pulse(frame, is_calm=True)
            call = Call(id(frame), site, id(module), self.modules.name_of(module, site.module))
        elif self._is_users(code.co_filename):
            is_inline = code.co_name in ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
            if is_inline:
                return self._on_event
            call = Call(id(frame), site, id(code), None)
        else:
            if code is self._profiler_start:
                self._on_other_profiler()
            return None
        self._move(Place(site.filename, site.lineno, call))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, result: object) -> Any:
        if not self._is_on:
            return None
        call = self.place.call
        if event == "line":
            if time.perf_counter_ns() > self._next_pulse:
                is_new = call and time.perf_counter_ns() - call.start_ns < _LONG_LIVED_NS
                self._check_pulse(frame, is_calm=not is_new)  # a hook inside an operator is brief
            self._move(Place(frame.f_code.co_filename, frame.f_lineno, call))
        elif event == "return":
            if call is None or call.frame_id != id(frame):
                self._return_to_caller_of(frame, call)
                return None
            if call.outermost is None:
                call.returned(result)
            self._move(call.site)
        return self._on_event

    def _return_to_caller_of(self, frame: FrameType, call: Call | None = None) -> None:
        caller = next(self._users_frames(frame.f_back), None)
        line = (caller.f_code.co_filename, caller.f_lineno) if caller else self.place.line
        self._move(Place(*line, call))

    def _check_pulse(self, frame: FrameType, *, is_calm: bool) -> None:
        if is_calm or time.perf_counter_ns() > self._next_pulse:
            self._pulse(lambda: is_calm and self.is_outside_operators(frame))
            self._next_pulse = time.perf_counter_ns() + _PULSE_NS

    def _move(self, place: Place) -> None:
        self.place, trail = place, self.trail
        trail.places.append(place)
        trail.sequences.append(self._sequence())
        trail.times.append(time.perf_counter_ns())


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
