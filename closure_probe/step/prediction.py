"""`predict_memory`: the peak of a step at a size that is never run."""

from __future__ import annotations

import bisect
import contextlib
import functools
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from closure_probe.capture.wrappers import file_of
from closure_probe.errors import ClosureProbeError
from closure_probe.sizes import Size, format_size, parse_size
from closure_probe.step.growth import Growth, Run
from closure_probe.step.ledger import Ledger
from closure_probe.step.recorder import recorded
from closure_probe.step.summary import main_device
from closure_probe.step.trace import require_torch

MakeStep = Callable[[int], Callable[[], object]]

_FEWEST_RUNS = 5
_TOLERANCE = 0.05
_COMFORTABLE_BYTES = 2**31
_LARGEST_SIZE = 2**40


@dataclass(frozen=True)
class Prediction:
    size: int
    peak_bytes: int
    """Above what is held once `make_step` has returned, so without the model and the inputs."""
    reliable: bool
    doubt: str
    """Why it is not reliable, or empty."""
    device: str
    measured: Mapping[int, int]
    """The real peak at each size that was run."""
    _growth: Growth = field(repr=False, compare=False)

    def largest_size_within(self, budget: Size) -> int:
        """The largest size whose peak fits, or 0 if none does."""
        allowed = parse_size(budget)
        largest = bisect.bisect(range(1, _LARGEST_SIZE + 1), allowed, key=self._growth.peak_at)
        if largest == _LARGEST_SIZE:
            raise ClosureProbeError(
                "The step's memory does not grow with its size, so any size fits."
            )
        return largest

    def __str__(self) -> str:
        runs = ", ".join(f"{format_size(peak)} at {size:,}" for size, peak in self.measured.items())
        sentences = [
            f"At size {self.size:,} the step needs about {format_size(self.peak_bytes)} on "
            f"{self.device}, besides the model and inputs that make_step builds.",
            f"Measured: {runs}.",
        ]
        if self.doubt:
            sentences.insert(1, f"This is not reliable: {self.doubt}.")
        if self.device == "cpu":
            sentences.append(
                "A CPU figure leaves out cuDNN's workspace, and a GPU's kernels may save other "
                "tensors for backward."
            )
        return "\n".join(textwrap.fill(sentence, 100) for sentence in sentences)


def predict_memory(
    make_step: MakeStep, size: int, *, sizes: Iterable[int] | None = None
) -> Prediction:
    """Predict a step's peak at `size` from real runs at small sizes.

    Args:
        make_step: Builds the model and inputs for a size, and returns the step to run.
        size: A batch size, a sequence length, or whatever else `make_step` takes.
        sizes: Those to run, where the model accepts only some. Five are needed to check the fit.
            By default they reach an eighth of `size` at most, and less where it is large.
    """
    if not callable(make_step):
        raise TypeError("make_step must be a function from a size to the step to run.")
    if type(size) is not int or size < 3:
        raise ValueError(
            f"size must be a whole number from 3 up, not {size!r}. Trace a smaller one."
        )
    chosen = None if sizes is None else sorted(set(sizes))
    if chosen is not None and (
        len(chosen) < 2 or not all(type(s) is int and 0 < s < size for s in chosen)
    ):
        raise ValueError(
            f"sizes must be two or more whole numbers from 1 to {size - 1}, not {chosen}."
        )
    require_torch("predict_memory")

    with _random_state_kept():
        run = functools.cache(functools.partial(_run, make_step))
        first = run((chosen or _sizes_of(_small_unit(size), size))[0])
        if main_device(first) != "cpu":
            run.cache_clear()  # that run also made the libraries' workspaces, which stay
        chosen = chosen or _affordable_sizes(first, size)
        ledgers = {each: run(each) for each in chosen}
    device = main_device(ledgers[chosen[-1]])
    runs = {each: _as_run(ledger, device) for each, ledger in ledgers.items()}
    growth = Growth(runs)
    doubt = _doubt(runs, growth, size)
    measured = {each: run.peak for each, run in runs.items()}
    return Prediction(size, growth.peak_at(size), not doubt, doubt, device, measured, growth)


def _affordable_sizes(first: Ledger, size: int) -> list[int]:
    """The sizes to run, given a first run. They are lower where the last would be heavy."""
    device, unit = main_device(first), _small_unit(size)
    if size < 64:
        return _sizes_of(unit, size)
    expected = 4 * _as_run(first, device).peak
    while expected > _COMFORTABLE_BYTES and unit:
        expected, unit = expected // 2, unit // 2
    # A GPU rounds small blocks up so far that their growth does not show. It may be quadratic.
    while device != "cpu" and 0 < unit <= size // 128 and expected * 16 <= _COMFORTABLE_BYTES:
        expected, unit = expected * 4, unit * 2
    return _sizes_of(unit, size)


def _small_unit(size: int) -> int:
    """A power of two, whose multiples suit most models."""
    return 1 << max(min(size // 64, max(size // 512, 2)).bit_length() - 1, 0)


def _sizes_of(unit: int, size: int) -> list[int]:
    if size < 64:
        return [each for each in range(1, _FEWEST_RUNS + 1) if each < size]
    return [unit * each for each in (2, 3, 4, 6, 8)] if unit else [2, 3, 4, 5, 6]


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


@contextlib.contextmanager
def _without_cudnn_search() -> Iterator[None]:
    """With `benchmark`, each new shape tries plans in a workspace as large as the GPU allows."""
    cudnn = sys.modules["torch"].backends.cudnn
    before, cudnn.benchmark = cudnn.benchmark, False
    try:
        yield
    finally:
        cudnn.benchmark = before


def _run(make_step: MakeStep, size: int) -> Ledger:
    step = make_step(size)
    if not callable(step):
        raise TypeError(f"make_step must return the step to run, not a {type(step).__name__}.")
    ledger = Ledger(keeps_history=True)
    with _without_cudnn_search(), recorded(ledger, file_of(step)):
        step()
    if ledger.gaps:
        raise ClosureProbeError(f"predict_memory cannot measure here. {' '.join(ledger.gaps)}")
    return ledger


def _as_run(ledger: Ledger, device: str) -> Run:
    account = ledger.accounts.get(device)
    blocks = account.blocks if account else []
    ends = [(b.born, b, True) for b in blocks] + [(b.died, b, False) for b in blocks]
    ends.sort(key=lambda end: (end[0], end[2]))
    return Run([end[1:] for end in ends], is_rounded=device != "cpu")


def _doubt(runs: Mapping[int, Run], growth: Growth, size: int) -> str:
    """Why the prediction is not reliable, or nothing.

    A fit without the largest run must give that run, and agree about `size`.
    """
    if len(runs) < _FEWEST_RUNS:
        return f"checking the fit takes {_FEWEST_RUNS} sizes, and {len(runs)} were run"
    last = max(runs)
    if not runs[last].peak:
        return "torch allocated nothing in this thread"
    if (most := growth.most_at(size)) > growth.peak_at(size) * (1 + _TOLERANCE):
        return (
            "the sizes that were run are so small that the allocator's rounding could hide growth "
            f"up to {format_size(most)}"
        )
    # On a GPU a run's peak also has what its blocks were rounded up by, which is no growth.
    at_last = growth.peak_at(last) if runs[last].is_rounded else runs[last].peak
    earlier = Growth({each: run for each, run in runs.items() if each != last})
    for at, expected in ((last, at_last), (size, growth.peak_at(size))):
        if abs(earlier.peak_at(at) - expected) > abs(expected) * _TOLERANCE:
            return (
                f"the smaller runs give {format_size(earlier.peak_at(at))} for size {at:,}, and "
                f"with the largest it is {format_size(expected)}"
            )
    return ""
