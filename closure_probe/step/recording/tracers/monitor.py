"""Follow a thread with `sys.monitoring`, which can switch off a single line for good.

Its events come from every thread, so each callback checks which thread it is on.
"""

from __future__ import annotations

import sys
from threading import get_ident
from types import CodeType
from typing import Any

from closure_probe.compat import torch_calls
from closure_probe.step.recording.follower import Follower, stack
from closure_probe.step.recording.places import Kind

_monitoring: Any = vars(sys)["monitoring"]
_events, _DISABLE = _monitoring.events, _monitoring.DISABLE

_UNRESERVED_TOOLS = (4, 3)
_EVERYWHERE = _events.PY_START | _events.PY_THROW | _events.PY_UNWIND
_FRAMES = _events.PY_RESUME | _events.PY_RETURN | _events.PY_YIELD
_LINES = _events.LINE | _events.JUMP


def free_tool() -> int | None:
    return next((tool for tool in _UNRESERVED_TOOLS if _monitoring.get_tool(tool) is None), None)


class Monitor:
    def __init__(self, follower: Follower, tool: int) -> None:
        self._follower, self._plain = follower, follower.plain
        self._tool, self._thread = tool, get_ident()
        self._followed: dict[int, tuple[CodeType, Kind]] = {}
        self._loops: dict[tuple[int, int], int] = {}
        """The line of each jump, by code and offset, that stays within its line."""
        self._callbacks: dict[int, Any] = {
            _events.PY_START: self._on_start,
            _events.PY_RESUME: self._on_start,
            _events.PY_THROW: self._on_throw,
            _events.LINE: self._on_line,
            _events.JUMP: self._on_jump,
            _events.PY_RETURN: self._on_return,
            _events.PY_YIELD: self._on_return,
            _events.PY_UNWIND: self._on_unwind,
        }

    def start(self) -> None:
        _monitoring.use_tool_id(self._tool, "closure_probe")
        for event, callback in self._callbacks.items():
            torch_calls.never_compile(callback.__code__)
            _monitoring.register_callback(self._tool, event, callback)
        self._follower.catch_up(sys._getframe())
        for frame in self._follower.users_among(stack(sys._getframe())):
            self._follow(frame.f_code, Kind.USERS)
        _monitoring.restart_events()  # what an earlier trace switched off
        _monitoring.set_events(self._tool, _EVERYWHERE)

    def stop(self) -> bool:
        _monitoring.set_events(self._tool, 0)
        for code, _ in self._followed.values():
            _monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            _monitoring.register_callback(self._tool, event, None)
        _monitoring.free_tool_id(self._tool)
        self._followed.clear()
        self._loops.clear()
        return True

    def review(self) -> None:
        """Do nothing: each callback looks up what is plain as it runs."""

    def wake(self) -> None:
        for lines in list(self._plain.lines.values()):
            lines.clear()
        _monitoring.restart_events()

    def _follow(self, code: CodeType, kind: Kind) -> None:
        self._followed[id(code)] = code, kind
        _monitoring.set_local_events(
            self._tool, code, _FRAMES | _LINES if kind.has_lines else _FRAMES
        )

    def _on_start(self, code: CodeType, _offset: int) -> Any:
        if self._plain.is_function(code):
            return _DISABLE
        frame = sys._getframe(1)
        if get_ident() != self._thread:
            is_wanted = self._follower.is_dismissed or self._follower.kind_of(frame).is_followed
            return None if is_wanted else _DISABLE
        if id(code) not in self._followed:
            if not (kind := self._follower.meet(frame)).is_followed:
                return _DISABLE
            self._follow(code, kind)
        self._follower.on_call(frame, self._followed[id(code)][1])
        return None

    def _on_throw(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        if self._is_followed_here(code):
            self._follower.on_call(sys._getframe(1), self._followed[id(code)][1])

    def _on_line(self, code: CodeType, lineno: int) -> Any:
        if lineno in self._plain.lines[code.co_filename]:
            return _DISABLE
        if get_ident() == self._thread and (known := self._followed.get(id(code))):
            self._follower.on_line(sys._getframe(1), known[1])
        return None

    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        """Report each pass of a one-line loop, which gives no line event but needs flushes too."""
        if (key := (id(code), source)) not in self._loops:
            ends = (source, target)
            lines = {line for a, b, line in code.co_lines() if any(a <= end < b for end in ends)}
            if target > source or len(lines) > 1:
                return _DISABLE
            self._loops[key] = lines.pop() or 0
        if self._loops[key] in self._plain.loops[code.co_filename]:
            return _DISABLE
        if get_ident() == self._thread and (known := self._followed.get(id(code))):
            self._follower.on_line(sys._getframe(1), known[1])
        return None

    def _on_return(self, code: CodeType, _offset: int, result: object) -> Any:
        if self._is_followed_here(code):
            self._follower.on_return(sys._getframe(1), result)
        return _DISABLE if self._plain.is_function(code) else None

    def _on_unwind(self, code: CodeType, _offset: int, _error: BaseException) -> None:
        if self._is_followed_here(code):
            self._follower.on_return(sys._getframe(1), None)

    def _is_followed_here(self, code: CodeType) -> bool:
        is_followed = id(code) in self._followed and not self._plain.is_function(code)
        return is_followed and get_ident() == self._thread
