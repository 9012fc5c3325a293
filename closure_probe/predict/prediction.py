"""`predict_memory`: a function that builds a step, and a size, go in. A `Prediction` comes out."""

from __future__ import annotations

import bisect
import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError
from closure_probe.predict import sample_sizes
from closure_probe.predict.exploration import Explorer
from closure_probe.predict.growth import Fit, Growth, Point, Run
from closure_probe.predict.sample_runs import SampleRun
from closure_probe.report import html, trace_text
from closure_probe.sizes import Size, format_size, parse_size
from closure_probe.step.analysis.snapshot import PeakSnapshot
from closure_probe.step.findings import diagnose
from closure_probe.step.summary import use_at
from closure_probe.step.trace import require_torch
from closure_probe.tree import Finding
from closure_probe.usage import ROLES, DeviceUse, Line, ModuleUse, TensorUse, Usage

MakeStep = Callable[[Any], Callable[[], object]]

_LARGEST_SIZE = 2**40
_HEADROOM = 0.02


@dataclass(frozen=True)
class Prediction:
    size: Any
    """A whole number, or a tuple of them, as it was asked for."""
    peak_bytes: int
    """The peak of the first call, above the model and the inputs that `make_step` has built."""
    reliable: bool
    doubt: str
    """Why it is not reliable, or empty."""
    device: str
    measured: Mapping[Any, int]
    """The real `peak_bytes` at each size that was run."""
    _growth: Growth = field(repr=False, compare=False)
    _usage: Usage = field(repr=False, compare=False)
    _extent: str = field(default="in all", repr=False, compare=False)
    """What `total_bytes` covers, as the end of a sentence."""

    @property
    def _main(self) -> DeviceUse:
        return self._usage.devices[0]

    @property
    def total_bytes(self) -> int:
        """The peak of steady training, with the model, the inputs and the optimizer's state."""
        return self._main.peak_bytes

    @property
    def parts(self) -> dict[str, int]:
        """`total_bytes` by role."""
        return {role: self._main.parts.get(role, 0) for role in ROLES}

    @property
    def lines(self) -> tuple[Line, ...]:
        return self._main.lines

    @property
    def modules(self) -> tuple[ModuleUse, ...]:
        return self._main.modules

    @property
    def tensors(self) -> tuple[TensorUse, ...]:
        return self._main.tensors

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._usage.findings

    def fits(self, budget: Size) -> bool:
        return self.total_bytes <= parse_size(budget)

    def largest_size_within(self, budget: Size) -> int:
        """The largest size whose `total_bytes` fits in `budget`, or 0 if none does.

        Where the size is a tuple, this varies its first number and keeps the others.
        """
        allowed = parse_size(budget) * (1 - self._growth.headroom)
        largest = bisect.bisect(range(1, _LARGEST_SIZE + 1), allowed, key=self._growth.peak_at)
        if largest == _LARGEST_SIZE:
            raise ClosureProbeError(
                "The step's memory does not grow with its size, so any size fits."
            )
        return largest

    def to_html(self) -> str:
        return html.trace_page(self._usage, [*self._opening(), *self._closing()])

    def __str__(self) -> str:
        opening, closing = (
            [textwrap.fill(printable(sentence), 100) for sentence in sentences]
            for sentences in (self._opening(), self._closing())
        )
        return "\n".join([*opening, *trace_text.details(self._usage), "", *closing])

    def _repr_html_(self) -> str:
        return html.embedded(self.to_html())

    def _opening(self) -> Iterator[str]:
        yield (
            f"At size {_spelled(self.size)} the step needs about {format_size(self.total_bytes)} "
            f"on {self.device}, {self._extent}."
        )
        if self.doubt:
            yield f"This is not reliable: {self.doubt}."

    def _closing(self) -> Iterator[str]:
        largest = _spelled(max(self.measured))
        yield (
            f"It was run at {len(self.measured)} sizes, up to {largest}. Its first call "
            f"alone would add {format_size(self.peak_bytes)} to the model and the inputs."
        )
        if self.device == "cpu":
            yield (
                "A CPU figure leaves out cuDNN's workspace, and a GPU's kernels may save other "
                "tensors for backward."
            )
        else:
            yield "Leave room for CUDA's context, and for what its allocator reserves unused."


def _spelled(size: int | Point) -> str:
    return f"{size:,}" if isinstance(size, int) else str(size)


def predict_memory(
    make_step: MakeStep,
    size: int | tuple[int, ...],
    *,
    sizes: Iterable[int] | Iterable[tuple[int, ...]] | None = None,
) -> Prediction:
    """Predict what a step needs at `size`, from real runs at small sizes.

    Args:
        make_step: Builds the model and inputs for a size, and returns the step, to be called twice.
        size: A batch size, a tuple such as batch and length, or whatever else `make_step` takes.
        sizes: The sizes to run, if the model accepts only some. Five are needed to check the fit.
            Of tuples, the numbers are recombined, and five are needed in each position that varies.
            By default small sizes run, and then larger ones that are predicted to need at most
            256 MiB, or an eighth of what `size` needs if that is more.
    """
    if not callable(make_step):
        raise TypeError("make_step must be a function from a size to the step to run.")
    target = sample_sizes.checked_target(size)
    chosen = None if sizes is None else sample_sizes.checked_axes(sizes, size)
    require_torch("predict_memory")

    def as_asked(point: Point) -> Any:
        return point if isinstance(size, tuple) else point[0]

    explorer = Explorer(lambda point: SampleRun(make_step, as_asked(point)), target)
    with _random_state_kept():
        explored = explorer.by_itself(as_asked) if chosen is None else explorer.at_chosen(chosen)
    fit, runs = explored.fit, explored.runs
    largest = explorer.samples[fit.corner]
    scaled = fit.with_shapes_at(target)
    snapshot = PeakSnapshot.at_peak_of(largest.log, scaled.allocations)
    findings = (*largest.log.models.findings.values(), *diagnose(snapshot))
    doubt = explored.doubt_at(target, scaled)
    if largest.second_error and largest.log.optimizer_steps:
        doubt = f"a second call of the step raised {largest.second_error}"
    if largest.log.scaler_steps and not largest.log.optimizer_steps:
        doubt = "its GradScaler skipped every step, so the optimizer's state is missing"
    return Prediction(
        size,
        scaled.first_peak,
        not doubt,
        doubt or "",
        largest.device,
        {as_asked(point): run.first_peak for point, run in explored.measured.items()},
        Growth(fit.levels(target), 0 if _is_exact(fit, runs) else _HEADROOM),
        Usage((use_at(largest.device, snapshot),), findings),
    )


def _is_exact(fit: Fit, runs: Mapping[Point, Run]) -> bool:
    """Whether the fit gives every run's peak to the byte, on a device that does not round sizes."""
    return not fit.run.is_rounded and all(map(fit.explains, runs, runs.values()))


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    torch = sys.modules["torch"]
    if torch.cuda.is_available():
        torch.cuda.init()  # its generators exist only from then on
    states = [(g, g.get_state()) for g in (torch.default_generator, *torch.cuda.default_generators)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
