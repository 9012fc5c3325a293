"""`trace_memory`, and the `Trace` that it gives."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast, overload

from closure_probe.capture.objects.wrappers import file_of
from closure_probe.errors import ClosureProbeError
from closure_probe.report import files, html, trace_text
from closure_probe.sizes import format_size
from closure_probe.step import out_of_memory
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.open_traces import recorded
from closure_probe.step.summary import summarise
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, TensorUse, Usage

F = TypeVar("F", bound=Callable[..., Any])


class Trace:
    """A context manager and a decorator. Its figures are those of the last block or call."""

    def __init__(self, usage: Usage | None = None) -> None:
        self._usage = usage
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> Trace:
        block = self._tracing(sys._getframe(1).f_code.co_filename)
        block.__enter__()
        self._blocks.append(block)
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._blocks.pop().__exit__(*exc_info)

    def __call__(self, step: F) -> F:
        """Decorate `step` so that it runs inside this trace, which becomes its `trace`."""
        is_lazy = inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step)
        if not callable(step) or is_lazy:
            raise TypeError(
                "trace_memory decorates a plain function or method. In a generator or a coroutine, "
                "put `with trace_memory():` around the step."
            )

        @functools.wraps(step, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            with self._tracing(file_of(step)):
                return step(*args, **kwargs)

        vars(traced)["trace"] = self
        return cast(F, traced)

    @contextlib.contextmanager
    def _tracing(self, own_file: str | None) -> Iterator[None]:
        require_torch("trace_memory")
        log, self._usage = AllocationLog(), None
        try:
            with explaining_out_of_memory(log, own_file):
                yield
        except BaseException as error:
            self._usage = _usage_after(error, log)
            raise
        self._usage = summarise(log)
        for gap in self._usage.gaps:
            warnings.warn(f"trace_memory missed allocations. {gap}", RuntimeWarning, stacklevel=4)

    @property
    def usage(self) -> Usage:
        if self._usage is None:
            raise ClosureProbeError("A trace has figures only once its block has ended.")
        return self._usage

    @property
    def devices(self) -> dict[str, DeviceUse]:
        """Each device's own figures. Those below are the first one's."""
        return {use.device: use for use in self.usage.devices}

    @property
    def peak_bytes(self) -> int:
        """The most that torch's allocator held at once, above what it held at the start."""
        return self.usage.devices[0].peak_bytes

    @property
    def lines(self) -> tuple[Line, ...]:
        """What was live at the peak, by the user's line, largest first."""
        return self.usage.devices[0].lines

    @property
    def modules(self) -> tuple[ModuleUse, ...]:
        return self.usage.devices[0].modules

    @property
    def tensors(self) -> tuple[TensorUse, ...]:
        """The largest tensors at the peak, with like ones grouped."""
        return self.usage.devices[0].tensors

    @property
    def parts(self) -> Mapping[str, int]:
        """What was live at the peak, by role."""
        return self.usage.devices[0].parts

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.usage.findings

    @property
    def failure(self) -> Line | None:
        """The line on which memory ran out, with the bytes that it asked for."""
        return self.usage.failure

    @property
    def gaps(self) -> tuple[str, ...]:
        """Why part of the block went unseen. If there is any, the peak may be too low."""
        return self.usage.gaps

    def to_dict(self) -> dict[str, Any]:
        fields = json.loads(json.dumps(dataclasses.asdict(self.usage)))  # lists, not tuples
        return {**files.header("trace", 1), "peak_bytes": self.peak_bytes, **fields}

    def to_html(self) -> str:
        return html.trace_page(self.usage)

    def __str__(self) -> str:
        return trace_text.render(self.usage)

    def __repr__(self) -> str:
        return f"<Trace: {format_size(self.peak_bytes) if self._usage else 'no figures yet'}>"

    def _repr_html_(self) -> str:
        return html.embedded(self.to_html())

    def __reduce__(self) -> tuple[Any, ...]:
        return Trace, (self._usage,)


@overload
def trace_memory() -> Trace: ...


@overload
def trace_memory(step: F, /) -> F: ...


def trace_memory(step: Any = None, /) -> Any:
    """Find the peak of torch's memory in a block or a function, and the lines that caused it.

    If memory runs out inside, the error goes on with the trace in its message and as its `report`.
    """
    return Trace() if step is None else Trace()(step)


@contextlib.contextmanager
def explaining_out_of_memory(log: AllocationLog, own_file: str | None) -> Iterator[None]:
    """Record into `log`, and attach a trace to any out-of-memory error that has none yet."""
    try:
        with recorded(log, own_file):
            yield
    except (MemoryError, RuntimeError) as error:
        if out_of_memory.is_out_of_memory(error) and "report" not in vars(error):
            with contextlib.suppress(MemoryError):
                log.explanation = summarise(log, error)
                out_of_memory.attach(error, Trace(log.explanation))
        raise


def _usage_after(error: BaseException, log: AllocationLog) -> Usage | None:
    """The figures of a block that `error` ended, or None if there is no memory to work them out."""
    # An inner trace may have explained the error, and this one then has the same failure.
    is_explained = out_of_memory.is_out_of_memory(error) and isinstance(
        vars(error).get("report"), Trace
    )
    with contextlib.suppress(MemoryError):
        return log.explanation or summarise(log, error if is_explained else None)
    return None


def require_torch(feature: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"{feature} needs torch, from the extra closure-probe[torch]. "
            "Install it with: pip install torch"
        ) from error
