"""Torch's profiler, through its private event tree.

The public events give no address for an allocation, so a free cannot be matched to it. They also
take several times as long to build as the step takes to run.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from closure_probe.compat import torch_calls, torch_events, torch_sessions, torch_tensors
from closure_probe.compat.names import Feature
from closure_probe.compat.torch_events import Forms, MemoryRecord, Operator

NAMES = (
    "torch:_C._autograd._ProfilerResult.experimental_event_tree",
    "torch:_C._profiler.RecordScope",
    "torch:_C._profiler._ExtraFields_Allocation",
    "torch:_C._profiler._RecordFunctionFast",
    "torch.autograd:_disable_profiler",
    "torch.autograd:_enable_profiler",
    "torch.autograd:_prepare_profiler",
    "torch.autograd:_profiler_enabled",
    "torch.autograd.profiler:_is_profiler_enabled",
)
TRACING = Feature(
    "trace memory",
    (
        *(*NAMES, *torch_calls.NAMES, *torch_events.NAMES),
        *(*torch_sessions.NAMES, *torch_tensors.MODULES.names),
    ),
)

MARKER = "closure_probe"
CAST, FOREACH = "aten::_to_copy", "aten::_foreach"
LOG_SOFTMAX, UNFUSED_ATTENTION = "aten::_log_softmax", "aten::_scaled_dot_product_attention_math"

_BACKWARD_PREFIX = "autograd::engine::evaluate_function"
_KINETO_LEVEL, _SILENT = "KINETO_LOG_LEVEL", 6
_KINETO_VARIABLE = "_ZN9libkineto6Logger14severityLevel_E"
_INIT_ERROR = b"External init callback must run in same thread"
_NO_SEQUENCE = -1
_WHOLE = "closure_probe segment"
_FAILURE = "[OutOfMemory]"
_NOTABLE_BYTES = 2**14
_ELEMENTWISE = {f"aten::{name}" for name in ("add", "sub", "mul", "div", "eq", "ne", "lt", "gt")}
_MAKING = ("aten::empty", "aten::empty_strided")

_is_initialised = False


class Segment(NamedTuple):
    """What was recorded between one start and stop. Each list is in order of time."""

    operators: list[Operator]
    """The markers and backward nodes."""
    records: list[MemoryRecord]
    makers: list[Operator]
    """The operators that made autograd nodes on a GPU's own thread, as `create_graph` has them."""
    busy_times: list[int]
    """When Python called an operator."""
    has_unreported: bool
    """Whether a tensor was made with no allocation, because it is empty or none was reported."""


def _torch() -> Any:
    return sys.modules["torch"]


def is_profiling() -> bool:
    torch = _torch()
    is_on = torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled
    return bool(is_on) or torch_sessions.is_any_warming_up()


def start(*, is_bare: bool = False) -> Any:
    """Start recording this thread's operators and allocations. `stop` takes what this returns.

    The event tree drops a GPU's free that is outside any range, so all of it is put inside one.
    `record_function` ranges are left out: one that is open across a restart would corrupt memory.
    A bare recording has no operators, and is ended with `stop_bare`.
    """
    low, autograd = _torch()._C._profiler, _torch().autograd
    scopes = {low.RecordScope.FUNCTION, low.RecordScope.BACKWARD_FUNCTION}
    if is_bare:
        scopes = {low.RecordScope.LITE_INTERPRETER}  # only phones have it, and no scope means all
    whole = low._RecordFunctionFast(_WHOLE)  # first: a profiler left running crashes the exit
    with _kineto_silenced():
        autograd._enable_profiler(*_prepare(), scopes)
    whole.__enter__()
    return whole


def _prepare() -> tuple[Any, set[Any]]:
    """Take Kineto's session, and return the settings and activities that it has."""
    autograd = _torch().autograd
    profile = autograd.profiler.profile(use_kineto=True, profile_memory=True, record_shapes=True)
    arguments = profile.config(), {autograd.ProfilerActivity.CPU}
    _initialise(lambda: autograd._prepare_profiler(*arguments))
    return arguments


def _initialise(prepare: Callable[[], None]) -> None:
    """Call `prepare`, and drop the error that Kineto prints if its first use is in a thread.

    That error concerns only profiling on demand, and it is printed whatever the log level.
    """
    global _is_initialised
    was_initialised, _is_initialised = _is_initialised, True
    if was_initialised:
        return prepare()
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            prepare()
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            stderr.writelines(line for line in caught if _INIT_ERROR not in line)


@contextlib.contextmanager
def _kineto_silenced() -> Iterator[None]:
    """Keep Kineto from printing at each start and stop.

    It reads its level from the environment once, which a profiler of the user's may have had it do.
    """
    if _KINETO_LEVEL in os.environ:
        yield
        return
    os.environ[_KINETO_LEVEL], level = str(_SILENT), _kineto_level()
    before, level.value = level.value, _SILENT
    try:
        yield
    finally:
        level.value = before or _SILENT  # it is 0 until it has been read
        del os.environ[_KINETO_LEVEL]


@functools.cache
def _kineto_level() -> ctypes.c_int:
    """Kineto's variable for its log level, or a dummy on a platform that does not export it."""
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(_torch()._C.__file__), _KINETO_VARIABLE)
    except (OSError, ValueError):
        return ctypes.c_int()


def marker() -> Any:
    """A context manager that leaves an event, ten times as fast as `record_function`."""
    return _torch()._C._profiler._RecordFunctionFast(MARKER)


def _result(whole: Any, rivals: torch_sessions.Rivals) -> Any:
    whole.__exit__(None, None, None)
    with torch_sessions.lock, _kineto_silenced():
        if rivals.took_session and not rivals.is_open:  # ending needs a session, and any will do
            _prepare()
        result = _torch().autograd._disable_profiler()
        if rivals.took_session and rivals.is_open:  # that ended the session of another thread
            _prepare()
    return result


class BareSegment(NamedTuple):
    on_cpu: list[tuple[int, int]]
    """The address and size of each allocation and free, in order. A free's size is negative."""
    fall: dict[str, int]
    """For each GPU, how far its highest level was above its last."""
    has_failure: bool


def stop_bare(whole: Any, rivals: torch_sessions.Rivals) -> BareSegment:
    """With no operators, the tree has only the CPU's events. The flat list has no addresses."""
    result, allocation = _result(whole, rivals), _torch()._C._profiler._ExtraFields_Allocation
    events = [root.extra_fields for root in result.experimental_event_tree()]
    on_cpu = [(fields.ptr, fields.alloc_size) for fields in events if type(fields) is allocation]
    has_failure, fall, cpu = (
        len(on_cpu) < len(events),
        dict[str, int](),
        _torch().autograd.DeviceType.CPU,
    )
    if _has_accelerator():
        on_gpus = [event for event in result.events() if event.device_type() != cpu]
        for event in sorted(on_gpus, key=lambda event: event.start_ns()):
            device = f"{event.device_type().name.lower()}:{event.device_index()}"
            has_failure |= event.name() == _FAILURE
            fall[device] = max(fall.get(device, 0) - event.nbytes(), 0)
    return BareSegment(on_cpu, fall, has_failure)


@functools.cache
def _has_accelerator() -> bool:
    torch = _torch()
    return any(backend.device_count() for backend in (torch.cuda, torch.xpu))


def stop(
    whole: Any, forms: Forms, rivals: torch_sessions.Rivals, *, knows_other_threads: bool = False
) -> Segment:
    """End a recording. `knows_other_threads` says that an earlier segment had `makers`."""
    result = _result(whole, rivals)
    reader = _EventReader(result.experimental_event_tree(), forms)
    if reader.makers or knows_other_threads:
        # Only the flat list of events has this, and making that list is slow.
        threads = {event.correlation_id(): event.fwd_thread_id() for event in result.events()}
        reader = _EventReader(result.experimental_event_tree(), forms, threads)
    found = reader.operators, reader.records, reader.makers
    for current in found:
        current.sort(key=lambda event: event.time_ns)
    _describe_last_failure(reader.records, result)
    return Segment(*found, reader.busy_times, reader.has_unreported)


class _Around(NamedTuple):
    """The operators that an event is inside of."""

    event: Any
    """The innermost operator that has tensors for arguments."""
    operator: Operator | None
    names: tuple[str, ...]
    copies_repeats: bool
    elementwise: Any = None
    """The innermost operator of a forward pass that may broadcast."""


class _EventReader:
    """Goes through one event tree."""

    def __init__(
        self, roots: list[Any], forms: Forms, forward_threads: dict[int, int] | None = None
    ) -> None:
        self.operators: list[Operator] = []
        self.records: list[MemoryRecord] = []
        self.makers: list[Operator] = []
        self.busy_times: list[int] = []
        self.has_unreported = False
        self._forward_threads = forward_threads or {}
        self._own_thread = next((root.start_tid for root in roots if root.name == _WHOLE), None)
        self._forms = forms
        self._called: Any = None
        """The event of the operator that Python called last, until that has made something."""
        self._made_by: list[tuple[MemoryRecord, Any]] = []
        self._read(roots)
        for record, maker in self._made_by:
            record.form = record.form or forms.guess(record, maker)

    def _broadcasts(self, around: _Around) -> bool:
        return around.elementwise is not None and self._forms.broadcasts(around.elementwise)

    def _read(self, roots: list[Any]) -> None:
        kinds: Any = roots and type(roots[0].tag)
        pending = [(event, _Around(None, None, (), False)) for event in reversed(roots)]
        while pending:
            event, around = pending.pop()
            if (kind := event.tag) == kinds.TorchOp:
                name, children, names = event.name, event.children, around.names
                operator = self._operator(event, name, around.operator, names)
                self._forms.on_operator(event)
                if children:
                    names += () if name == _WHOLE else (name,)
                    repeats = name == "aten::clone" and self._forms.repeats_elements(event)
                    maker = around.event if name in _MAKING else event
                    is_forward = operator is not None and operator.sequence is None
                    called = event if is_forward and name in _ELEMENTWISE else around.elementwise
                    inside = _Around(
                        maker, operator, names, repeats or around.copies_repeats, called
                    )
                    pending += [(child, inside) for child in reversed(children)]
                elif name in _MAKING:
                    self.has_unreported = True
            elif kind == kinds.Allocation:
                self._add_record(event, around)
            elif event.name == _FAILURE:
                where = around.operator, around.names
                failure = MemoryRecord(event.start_time_ns, "", None, 0, 0, *where)
                failure.copies_repeats = around.copies_repeats
                failure.is_broadcast = self._broadcasts(around)
                self.records.append(failure)

    def _add_record(self, event: Any, around: _Around) -> None:
        fields = event.extra_fields
        what = str(fields.device), fields.ptr, fields.alloc_size, fields.total_allocated
        record = MemoryRecord(event.start_time_ns, *what, around.operator, around.names)
        record.copies_repeats = around.copies_repeats
        record.is_broadcast = record.size > _NOTABLE_BYTES and self._broadcasts(around)
        self.records.append(record)
        if record.size > 0 and around.operator and self._called:
            self._forms.on_reader(around.operator, self._called)
            self._called = None
        self._forms.on_record(record)
        if record.size > 0 and around.event:
            self._made_by.append((record, around.event))

    def _operator(
        self, event: Any, name: str, around: Operator | None, names: tuple[str, ...]
    ) -> Operator | None:
        """The operator that is charged with what `event` allocates: the outermost one."""
        is_in_backward = around is not None and around.sequence is not None
        if name.startswith(_BACKWARD_PREFIX) and not is_in_backward:  # not inside a checkpoint's
            number = max(event.extra_fields.sequence_number, _NO_SEQUENCE)
            thread = self._forward_threads.get(event.correlation_id)
            thread = thread if thread and thread != self._own_thread else None
            self._called = None
            self.operators.append(node := Operator(name, event.start_time_ns, number, thread))
            return node
        if name == MARKER:
            self.operators.append(Operator(name, event.start_time_ns, None))
        elif around is None and name.startswith("aten::"):
            self._called = event
            self.busy_times.append((event.start_time_ns + event.end_time_ns) // 2)
            return Operator(name, self.busy_times[-1], None)
        elif len(names) == 2 and is_in_backward and event.start_tid != self._own_thread:
            number = event.extra_fields.sequence_number  # of a call from a node's own code
            if number >= 0:
                self.makers.append(Operator(name, event.start_time_ns, number, event.start_tid))
        return around


def _describe_last_failure(records: list[MemoryRecord], result: Any) -> None:
    """Fill in the device and the sizes. Torch gives a failure's sizes only in a saved trace."""
    failed = [position for position, record in enumerate(records) if record.address is None]
    if not failed:
        return
    event = max((e for e in result.events() if e.name() == _FAILURE), key=lambda e: e.start_ns())
    kind, failure = event.device_type().name.lower(), records[failed[-1]]
    if kind == "cpu":
        records[failed[-1]] = replace(failure, device=kind)  # its error has the exact size
        return
    with tempfile.TemporaryDirectory() as folder:
        result.save(path := os.path.join(folder, "trace.json"))
        saved = json.loads(Path(path).read_bytes())["traceEvents"]
    sizes = max((e for e in saved if e.get("name") == _FAILURE), key=lambda e: e["ts"])["args"]
    records[failed[-1]] = replace(
        failure,
        device=f"{kind}:{event.device_index()}",
        size=sizes["Bytes"],
        total=sizes["Total Allocated"],
        reserved=sizes["Total Reserved"],
    )
