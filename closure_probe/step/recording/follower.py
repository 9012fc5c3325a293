"""Follow one thread through the user's lines, through modules, and through libraries of models.

A tracer tells the `Follower` of each call, line and return. The follower appends a timestamped
`Place` to its trail for each, so that an allocation's time later tells which line made it. It also
calls its `Listener` at two kinds of point. A *pulse* comes every 20 ms or 500 places, and is a
chance to flush the profiler's events. A *milestone* is pass 1, 4, 16 and so on through a loop,
model or optimizer, and is a chance to scan the user's variables.

A torch function mode could label operators too, but torch takes other code paths under one: a
`TransformerEncoder` leaves its fast path, and gives other results.
"""

from __future__ import annotations

import collections
import re
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Protocol

from closure_probe.bytecode import line_starts
from closure_probe.capture.objects import authors
from closure_probe.capture.objects.authors import Author
from closure_probe.compat import torch_calls
from closure_probe.compat.interrupts import stack
from closure_probe.step.recording.modules import ModuleNames
from closure_probe.step.recording.places import Call, Kind, Place, Scope, source_at, tensors_in

_PULSE_NS, _PULSE_PLACES = 20_000_000, 500
_TORCH_NAMES = frozenset({"torch", "nn", "Tensor"})


class Listener(Protocol):
    """What a follower calls as the thread runs. `open_traces` implements it."""

    def on_pulse(self, frame: FrameType) -> None:
        """Called now and then, and before each call of a whole model."""

    def on_milestone(self, frame: FrameType, *, is_last_chance: bool) -> None:
        """Called ever more rarely at loops, models and returns, where variables tell the most.

        `is_last_chance` says that a function with a loop is returning, and its locals will go.
        """

    def on_replay(self) -> None: ...

    def hold(self, frame: FrameType) -> None:
        """Stop the profiler until `release`."""

    def release(self) -> None: ...


@dataclass(slots=True)
class Trail:
    """What the thread did during one segment, which is the time between two flushes."""

    places: list[Place] = field(default_factory=list)
    handed: dict[int, list[int]] = field(default_factory=dict)
    """By address, the times at which a tensor was an argument of a whole model."""
    optimizer_steps: int = 0
    scaler_steps: int = 0


class Follower:
    """Turns the calls, lines and returns that a tracer tells of into a trail of places."""

    def __init__(self, listener: Listener) -> None:
        self.trail = Trail()
        self.place = Place("<unknown>", 0)
        self.modules, self.plain = ModuleNames(), PlainCode()
        self.own_files: set[str] = set()
        """Files that count as the user's even if they are installed, such as the traced one."""
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.is_dismissed = False
        self._passes: collections.Counter[Hashable] = collections.Counter()
        self._listener = listener
        self._next_pulse_ns = self._next_pulse_length = self._model_calls = 0
        self._sequence, self._torch_folder = torch_calls.sequence_counter(), torch_calls.folder()
        self._landmarks = {
            id(torch_calls.module_call()): Kind.MODULE,
            id(torch_calls.optimizer_step()): Kind.OPTIMIZER,
            id(torch_calls.scaler_step()): Kind.SCALER,
            id(torch_calls.tensor_swap()): Kind.SWAP,
            id(torch_calls.graph_replay()): Kind.REPLAY,
        }

    @property
    def owners(self) -> list[Any]:
        """The modules and optimizers that have run, and are still there."""
        return [*self.modules.alive, *self._optimizers.values()]

    def dismiss(self) -> None:
        """Ask, from another thread, to stop following.

        Only the followed thread can stop its profiler, so this makes it pulse at its next chance.
        """
        self.is_dismissed, self._next_pulse_ns = True, 0

    def meet(self, frame: FrameType) -> Kind:
        """Classify a function that the followed thread calls for the first time."""
        if self.is_dismissed:
            self._pulse(frame)
        return Kind.UNFOLLOWED if self.is_dismissed else self.kind_of(frame)

    def kind_of(self, frame: FrameType) -> Kind:
        code, filename = frame.f_code, frame.f_code.co_filename
        if self._is_users_frame(frame):
            return Kind.USERS
        if filename.startswith(self._torch_folder):
            return self._landmarks.get(id(code), Kind.UNFOLLOWED)
        computes = code.co_name != "<module>" and not _TORCH_NAMES.isdisjoint(frame.f_globals)
        is_librarys = authors.of_file(filename) in (Author.LIBRARY, Author.ADDED_LIBRARY)
        return Kind.LIBRARY if computes and is_librarys else Kind.UNFOLLOWED

    def is_users(self, filename: str) -> bool:
        return authors.is_users_file(filename) or filename in self.own_files

    def _is_users_frame(self, frame: FrameType) -> bool:
        if (filename := frame.f_code.co_filename) == "<string>":  # `-c`, or generated methods
            return frame.f_globals.get("__name__") in (None, "__main__")
        return self.is_users(filename)

    def users_among(self, frames: Iterable[FrameType]) -> Iterator[FrameType]:
        return filter(self._is_users_frame, frames)

    def take_trail(self) -> Trail:
        """Return the trail so far, and start a new one at the current place.

        The last place of the returned trail has no duration. It only marks the end.
        """
        self._move(self.place.again())
        trail, self.trail = self.trail, Trail()
        self._move(self.place.again())
        self._next_pulse_length = _PULSE_PLACES
        return trail

    def start_afresh(self) -> None:
        """Forget the trail and the passes, after a time in which the thread was not followed."""
        self.place = Place(*self.place.line)
        self._passes.clear()
        self.take_trail()

    def catch_up(self, frame: FrameType | None) -> None:
        """Move to the user's innermost line on `frame`'s stack, after unfollowed code."""
        running = set(map(identity, stack(frame)))
        scope = self.place.scope
        while scope and (scope.frame_id, id(scope.code)) not in running:
            scope = scope.site.scope
        self._move(Place(*self._users_line(frame), scope))

    def on_call(self, frame: FrameType, kind: Kind) -> None:
        if kind is Kind.REPLAY:
            self._listener.on_replay()
        elif kind is Kind.SWAP:
            self._listener.hold(frame)
        elif kind is Kind.SCALER:
            self.trail.scaler_steps += 1
        elif kind is Kind.OPTIMIZER:
            for optimizer in frame.f_locals["args"][:1]:
                self._optimizers[id(optimizer)] = optimizer
                self.modules.facts.can_fuse = "fused" in vars(optimizer).get("defaults", ())
            self.trail.optimizer_steps += 1
        elif kind is Kind.MODULE and not self.place.module:
            self._on_model_call(frame)

        site, scope = self.place, self._scope()
        if site.scope is not scope or (self.plain.has_lines and not site.inner):
            # The calling line may be plain code, which was not followed, so look it up.
            site = Place(*self._users_line(frame.f_back), scope, site.inner)
        call, inner, code = site.call, site.inner, frame.f_code
        if kind is Kind.MODULE:
            module = frame.f_locals["self"]
            call = Call(site, id(module), self.modules.name_of(module, site.module))
            if call.outermost is None:
                call.is_training = vars(module).get("training", True)
        elif kind is Kind.USERS and not is_comprehension(code):
            call, inner = Call(site, id(code), None), None
        is_in_optimizer = kind is Kind.OPTIMIZER or (site.is_in_optimizer and call is site.call)
        scope = Scope(id(frame), code, kind, site, call, is_in_optimizer)
        self._move(Place(site.filename, site.lineno, scope, inner))

    def _on_model_call(self, frame: FrameType) -> None:
        """Handle the call of an outermost module, and note which tensors are its inputs."""
        variables = frame.f_locals
        self.modules.name_of(variables["self"], None)
        self._count_pass(frame, (self.place.line, Kind.MODULE), first=1)
        self._pulse(frame)
        self._model_calls += 1
        for tensor in tensors_in(variables["args"], variables["kwargs"]):
            times = self.trail.handed.setdefault(torch_calls.address_of(tensor), [])
            times.append(time.perf_counter_ns())

    def on_line(self, frame: FrameType, kind: Kind) -> None:
        place, line = self.place, (frame.f_code.co_filename, frame.f_lineno)
        if place.time_ns > self._next_pulse_ns or len(self.trail.places) > self._next_pulse_length:
            self._pulse(frame)
        scope = self._scope()
        if kind is Kind.LIBRARY:
            self._move(Place(place.filename, place.lineno, scope, line))
            return
        if line[1] < place.lineno and line[0] == place.filename and not place.module:
            if scope:
                scope.has_looped = True
            self._count_pass(frame, line, first=4)
        self._move(Place(*line, scope))

    def on_return(self, frame: FrameType, result: object) -> None:
        scope = self._scope_of(frame)
        if scope is None:  # it began before the trace did
            self.catch_up(frame.f_back)
            return
        call, site = scope.call, scope.site
        if call and call is not site.call:
            call.end_ns = time.perf_counter_ns()
            if call.outermost is None:
                call.returned(result)
            if not call.module and (scope.has_looped or site.call is None):
                self._count_pass(frame, id(scope.code), first=1, is_last_chance=scope.has_looped)
        elif scope.kind is Kind.OPTIMIZER:
            self._count_pass(frame, site.line, first=1)
        elif scope.kind is Kind.SWAP:
            self._listener.release()
        self._move(site.again())

    def _count_pass(
        self, frame: FrameType, key: Hashable, *, first: int, is_last_chance: bool = False
    ) -> None:
        """Count one pass through `key`. Passes 1, 4, 16 and so on, from `first`, are milestones."""
        count = self._passes[key] = self._passes[key] + 1
        if count >= first and count.bit_count() == 1 and count.bit_length() % 2:
            self._listener.on_milestone(frame, is_last_chance=is_last_chance)

    def _scope(self) -> Scope | None:
        """The innermost scope whose return will be reported. That of a plain function is not."""
        scope = self.place.scope
        while scope and self.plain.is_function(scope.code):
            scope = scope.site.scope
        return scope

    def _scope_of(self, frame: FrameType) -> Scope | None:
        scope = self.place.scope
        while scope and not (scope.frame_id == id(frame) and scope.code is frame.f_code):
            scope = scope.site.scope
        return scope

    def _users_line(self, frame: FrameType | None) -> tuple[str, int]:
        caller = next(self.users_among(stack(frame)), None)
        return (caller.f_code.co_filename, caller.f_lineno) if caller else self.place.line

    def _pulse(self, frame: FrameType) -> None:
        self._listener.on_pulse(frame)
        self._next_pulse_ns = 0 if self.is_dismissed else time.perf_counter_ns() + _PULSE_NS
        self._next_pulse_length = len(self.trail.places) + _PULSE_PLACES

    def _move(self, place: Place) -> None:
        place.sequence, place.time_ns = self._sequence(), time.perf_counter_ns()
        place.model_calls = self._model_calls
        self.trail.places.append(place)
        self.place = place


def identity(frame: FrameType) -> tuple[int, int]:
    """A key for a frame. Holding the frame itself would keep its tensors after it has returned."""
    return id(frame), id(frame.f_code)


# Learn which code is plain Python, which runs no torch operator, so that a trace can skip it.
#
# Following a line takes a hundred times as long as running a simple one. A line or a function that
# has run many times without an operator is unlikely to run one later. If it does, its memory still
# counts, and goes to the last line that was followed.
#
# `sys.monitoring` can switch a plain line off. Under `sys.settrace`, as before Python 3.12, calls
# and many lines still cost a callback, so plain code stays several times slower than untraced.

_MANY_RUNS = 256
_CALLS_TORCH = re.compile(r"\btorch\.[\w.]+\(")
_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")


def is_comprehension(code: CodeType) -> bool:
    return code.co_name in _COMPREHENSIONS


class PlainCode:
    def __init__(self) -> None:
        self.lines: dict[str, set[int]] = collections.defaultdict(set)
        """The plain lines of each file. Tracers hold these sets, so change them only in place."""
        self.loops: dict[str, set[int]] = collections.defaultdict(set)
        """Lines that looped without an operator, as `torch.tensor([... for ...])` does."""
        self.has_lines = False
        self._functions: dict[int, CodeType] = {}
        self._runs: collections.Counter[tuple[str, int]] = collections.Counter()
        self._calls: collections.Counter[CodeType] = collections.Counter()
        self._busy_lines: set[tuple[str, int]] = set()
        self._busy_code: set[CodeType] = set()

    def is_function(self, code: CodeType) -> bool:
        """Whether `code` is a plain function."""
        return id(code) in self._functions

    def has_run_every_line(self, code: CodeType) -> bool:
        """Whether every line of a plain function has run. A branch that has not may allocate."""
        return all(self._runs[code.co_filename, line] for line in line_starts(code))

    def learn(self, trail: Sequence[Place], busy: Iterable[Place]) -> None:
        """Update what is plain from a trail. `busy` are its places at which an operator ran."""
        busy_lines = self._note_busy(busy)
        runs = collections.Counter(place.inner or place.line for place in trail)
        self._runs.update(runs)
        for line in runs.keys() - busy_lines:
            filename, lineno = line
            if runs[line] >= _MANY_RUNS:
                self.loops[filename].add(lineno)
            is_idle = self._runs[line] >= _MANY_RUNS and line not in self._busy_lines
            if is_idle and not _CALLS_TORCH.search(source_at(*line)):
                self.lines[filename].add(lineno)
                self.has_lines = True

        scopes = {place.scope for place in trail}
        codes = [scope.code for scope in scopes if scope and scope.kind.has_lines]
        self._calls.update(codes)
        for code in {id(code): code for code in codes}.values():
            if self._calls[code] >= _MANY_RUNS and code not in self._busy_code:
                self._functions[id(code)] = code

    def _note_busy(self, busy: Iterable[Place]) -> set[tuple[str, int]]:
        """Mark these places and all their callers as never plain. Return the lines among them."""
        lines: set[tuple[str, int]] = set()
        scopes: set[Scope] = set()
        for place in busy:
            lines.update((place.line, place.inner or place.line))
            while (scope := place.scope) and scope not in scopes:
                scopes.add(scope)
                place = scope.site
                lines.update((place.line, place.inner or place.line))
        self._busy_lines |= lines
        self._busy_code.update({id(scope.code): scope.code for scope in scopes}.values())
        return lines
