"""Torch's profiler, below its public face.

The public events give no address for an allocation, so a free cannot be matched to it. They also
take several times as long to build as the step takes to run.
"""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

NAMES = (
    "torch:_C._has_storage",
    "torch:_C._autograd._get_sequence_nr",
    "torch:_C._dynamo.eval_frame",
    "torch:_C._profiler._EventType",
    "torch:_C._profiler._RecordFunctionFast",
    "torch:nn.Module._call_impl",
    "torch.autograd:_disable_profiler",
    "torch.autograd:_enable_profiler",
    "torch.autograd:_prepare_profiler",
    "torch.autograd:_profiler_enabled",
    "torch.autograd.profiler:_is_profiler_enabled",
    "torch.autograd.profiler:profile._prepare_trace",
    "torch.utils._contextlib:context_decorator",
)

MARKER = "closure_probe"
PLAIN_CALLERS = ("nn/", "optim/", "amp/", "utils/_contextlib.py")
"""The parts of torch that call the user's code from Python, as an optimizer does Lightning's."""

_BACKWARD_PREFIX = "autograd::engine::evaluate_function"
_KINETO_LEVEL = "KINETO_LOG_LEVEL"
_NO_SEQUENCE = -1


class Operator(NamedTuple):
    """An operator that Python called, or one node of a backward pass."""

    name: str
    time_ns: int
    sequence: int | None
    """For a backward node, the number it got in forward, or -1 if it has none."""


class Allocation(NamedTuple):
    time_ns: int
    device: str
    address: int | None
    """None if the allocation failed."""
    size: int
    """Negative for a free."""
    total: int
    operator: Operator | None
    operators: tuple[str, ...]
    """The names of all operators around it, from the outside in."""


def _torch() -> Any:
    return sys.modules["torch"]


def is_profiling() -> bool:
    torch = _torch()
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def start() -> None:
    """Start recording this thread's operators and allocations.

    `record_function` ranges are left out: one that is open across a restart would corrupt memory.
    """
    low, autograd = _torch()._C._profiler, _torch().autograd
    config = autograd.profiler.profile(use_kineto=True, profile_memory=True).config()
    activities = {low.ProfilerActivity.CPU}
    with _kineto_silenced():
        autograd._prepare_profiler(config, activities)
    scopes = {low.RecordScope.FUNCTION, low.RecordScope.BACKWARD_FUNCTION}
    autograd._enable_profiler(config, activities, scopes)


@contextlib.contextmanager
def _kineto_silenced() -> Iterator[None]:
    """Keep Kineto from printing at each start and stop. It reads its level at the first."""
    is_unset = _KINETO_LEVEL not in os.environ
    os.environ.setdefault(_KINETO_LEVEL, "6")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[_KINETO_LEVEL]


def marker() -> Any:
    """A context manager that leaves an event, a tenth as slowly as `record_function`."""
    return _torch()._C._profiler._RecordFunctionFast(MARKER)


def sequence_counter() -> Any:
    """The function that gives the number which this thread's next autograd node will get."""
    return _torch()._C._autograd._get_sequence_nr


def stop() -> tuple[list[Operator], list[Allocation]]:
    """The markers and backward nodes, and all allocations, each in order of time."""
    result = _torch().autograd._disable_profiler()
    operators: list[Operator] = []
    allocations = list(_allocations(result.experimental_event_tree(), operators))
    allocations.sort(key=lambda allocation: allocation.time_ns)
    return sorted(operators, key=lambda operator: operator.time_ns), allocations


def _allocations(roots: list[Any], operators: list[Operator]) -> Iterator[Allocation]:
    kinds = _torch()._C._profiler._EventType
    pending: list[tuple[Any, Operator | None, tuple[str, ...]]]
    pending = [(event, None, ()) for event in reversed(roots)]
    while pending:
        event, operator, names = pending.pop()
        if (kind := event.tag) == kinds.TorchOp:
            name = event.name
            if name.startswith(_BACKWARD_PREFIX):
                number = event.extra_fields.sequence_number
                if operator is None or operator.sequence is None:  # not inside a checkpoint's
                    operator = Operator(name, event.start_time_ns, max(number, _NO_SEQUENCE))
                    operators.append(operator)
            elif name == MARKER:
                operators.append(Operator(name, event.start_time_ns, None))
            elif operator is None and name.startswith("aten::"):
                operator = Operator(name, (event.start_time_ns + event.end_time_ns) // 2, None)
            if children := event.children:
                names += (name,)
                pending += [(child, operator, names) for child in reversed(children)]
        elif kind == kinds.Allocation:
            fields = event.extra_fields
            what = str(fields.device), fields.ptr, fields.alloc_size, fields.total_allocated
            yield Allocation(event.start_time_ns, *what, operator, names)
        elif event.name == "[OutOfMemory]":  # torch exposes neither its kind nor its fields
            yield Allocation(event.start_time_ns, "", None, 0, 0, operator, names)


def has_storage(value: object) -> bool:
    """Whether `value` is a plain tensor whose data has an address, unlike one inside `vmap`."""
    return type(value) is _torch().Tensor and bool(_torch()._C._has_storage(value))


def module_call_code() -> types.CodeType:
    """The code that every call of a module runs. Global hooks would change torch's path."""
    code: types.CodeType = _torch().nn.Module._call_impl.__code__
    return code


def profiler_start_code() -> types.CodeType:
    """The code that every profiler of torch's runs before it takes over the thread."""
    code: types.CodeType = _torch().autograd.profiler.profile._prepare_trace.__code__
    return code


def never_compile(code: types.CodeType) -> None:
    """Keep `torch.compile` off a frame and all that it calls, without importing the compiler."""
    frames = _torch()._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(code)
