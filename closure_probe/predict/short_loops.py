"""Shorten a sample run's loops: a DataLoader gives a few batches, and then ends.

A loop that trains gets as many more as its optimizer needs to step twice, since it may accumulate
gradients. If the samples differ in size, each batch gets the largest one, and so is padded as the
largest real batch would be.
"""

from __future__ import annotations

import concurrent.futures
import copy
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol

from closure_probe.bytecode import is_stepping_a_loop
from closure_probe.capture.objects.authors import is_users_file
from closure_probe.capture.objects.members import attributes, columns_of
from closure_probe.compat.names import is_a
from closure_probe.step.analysis import holders

FEW_BATCHES, _MOST_BATCHES = 4, 256
_SCAN_SECONDS, _LONGER_SCAN_SECONDS, _MOST_SCANNED = 0.5, 5, 10**6
_PRIME, _DEEPEST = 2_654_435_761, 4
"""Going through indices in steps of a large prime reaches all of them, and soon the far end."""
_SAMPLERS_OF_ALL = ("SequentialSampler", "RandomSampler", "DistributedSampler")


class Training(Protocol):
    """What the loops need to know of the run that they are in."""

    backward_passes: int
    step_times: list[int]

    def begin(self) -> None:
        """Training has begun, or a loop is about to end early. Keep the user's files safe."""

    def is_users(self, frame: FrameType) -> bool: ...


@dataclass
class Loop:
    """One pass through a loader."""

    length: int | None
    batch_size: int | None
    times: list[int] = field(default_factory=list)
    """When each batch was asked for."""
    sizes: list[int] = field(default_factory=list)
    is_shortened: bool = False
    may_have_larger: bool = False
    """Whether its samples differ in size, and its batches may have lacked the largest."""

    @property
    def may_miss_largest(self) -> bool:
        full = self.sizes[: self.length and self.length - 1]  # the last batch may be smaller
        return self.is_shortened and (self.may_have_larger or max(full) > min(full) * 1.05)


class Scan(NamedTuple):
    largest: Any
    """The index of the largest sample, or None if all that were read are alike."""
    is_whole: bool


class Loaders:
    """Handlers for the methods of `DataLoader`, for one run."""

    def __init__(self, training: Training, scans: dict[object, Scan]) -> None:
        """`scans` has what earlier runs have learned of the datasets."""
        self._training, self._scans = training, scans
        self.loops: list[Loop] = []
        self.in_datasets: set[int] = set()
        """The addresses of the datasets' tensors."""

    def length(self, plainly: Callable[[Any], int], loader: Any) -> int:
        """A library such as Lightning validates after what it takes for the last batch."""
        length, caller = plainly(loader), sys._getframe(2)  # the frame between is the detour's
        if (
            length <= FEW_BATCHES
            or caller.f_globals is globals()
            or self._training.is_users(caller)
        ):
            return length
        return FEW_BATCHES

    def iterate(self, plainly: Callable[[Any], Any], loader: Any) -> Iterator[Any]:
        self.in_datasets |= holders.addresses_from([("dataset", loader.dataset)], is_users_file)
        loop = Loop(_length(loader), loader.batch_size)
        if loop.length is None or loop.length > FEW_BATCHES:
            loader = self._with_largest(loader, loop)
        if loader.num_workers > 1:  # their batches would come in another order in each run
            loader = _changed(loader, num_workers=1, persistent_workers=False)
        return self.shortened(plainly(loader), loop)

    def shortened(self, batches: Iterable[Any], loop: Loop) -> Iterator[Any]:
        self.loops.append(loop)
        return _Batches(iter(batches), loop, self._training)

    def _with_largest(self, loader: Any, loop: Loop) -> Any:
        """A loader whose every batch has the largest sample, if the samples differ."""
        if is_a(loader.dataset, "torch.utils.data.IterableDataset"):
            return loader
        key = type(loader.dataset).__name__, _length(loader.dataset), type(loader.sampler).__name__
        if key not in self._scans:
            with concurrent.futures.ThreadPoolExecutor(1) as untraced:
                self._scans[key] = untraced.submit(_scan, loader).result()
        largest, is_whole = self._scans[key]
        if largest is None:
            return loader
        has_plain_batches = (
            type(loader.batch_sampler) is sys.modules["torch"].utils.data.BatchSampler
        )
        loop.may_have_larger = not (is_whole and has_plain_batches)
        if not has_plain_batches:
            return loader
        self._training.begin()
        return _changed(
            loader,
            batch_sampler=_WithSample(loader.batch_sampler, largest),
            persistent_workers=False,
        )


def _changed(loader: Any, **settings: Any) -> Any:
    """A copy of a loader with other settings, which it would refuse to have assigned."""
    twin = copy.copy(loader)
    vars(twin).update(settings)
    return twin


class _WithSample:
    def __init__(self, batches: Any, index: Any) -> None:
        self._batches, self._index = batches, index

    def __iter__(self) -> Iterator[list[Any]]:
        return ([self._index, *batch[1:]] for batch in self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class _Batches:
    """A loader's iterator that ends early, unless the user's own code calls `next` on it."""

    def __init__(self, real: Iterator[Any], loop: Loop, training: Training) -> None:
        self._real, self._loop, self._training = real, loop, training
        self._passes, self._steps = training.backward_passes, len(training.step_times)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._real)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def __next__(self) -> Any:
        loop, training, caller = self._loop, self._training, sys._getframe(1)
        loop.times.append(time.perf_counter_ns())
        if len(loop.sizes) == FEW_BATCHES - 1 and loop.length != FEW_BATCHES:
            # A library stops here by itself, at the length that it was told.
            training.begin()
            loop.is_shortened = True
        may_end = is_stepping_a_loop(caller) or not training.is_users(caller)
        if may_end and loop.is_shortened and self._has_had_enough():
            raise StopIteration
        try:
            batch = next(self._real)
        except StopIteration:
            loop.is_shortened = False
            raise
        loop.sizes.append(_size_of(batch))
        return batch

    def _has_had_enough(self) -> bool:
        count, training = len(self._loop.sizes), self._training
        is_training = training.backward_passes > self._passes
        awaits_steps = is_training and len(training.step_times) < self._steps + 2
        return count >= (_MOST_BATCHES if awaits_steps else FEW_BATCHES)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _scan(loader: Any) -> Scan:
    """Read the samples without the model, for a moment, or for longer once they differ."""
    indices: Sequence[Any] = range(_length(loader.dataset) or 0)
    if type(loader.sampler).__name__ not in _SAMPLERS_OF_ALL:
        indices = [index for index, _ in zip(loader.sampler, range(_MOST_SCANNED), strict=False)]
    start, sizes, read = time.monotonic(), dict[int, Any](), 0
    while read < len(indices):
        if time.monotonic() - start > (_LONGER_SCAN_SECONDS if len(sizes) > 1 else _SCAN_SECONDS):
            break
        index, read = indices[read * _PRIME % len(indices)], read + 1
        try:
            sizes.setdefault(_size_of(loader.dataset[index], counts_text=True), index)
        except Exception:  # it takes only the indices that its own batch sampler gives
            break
    return Scan(sizes[max(sizes)] if len(sizes) > 1 else None, read == len(indices))


def _size_of(value: Any, *, counts_text: bool = False) -> int:
    """About how many numbers a sample or a batch has. A sample's text may become as many."""
    size, pending = 0, [(value, 0)]
    for item, depth in pending:
        if is_a(item, "torch.Tensor") or is_a(item, "numpy.ndarray"):
            size += 0 if getattr(item, "is_nested", False) else math.prod(item.shape)
        elif isinstance(item, str | bytes):
            size += len(item) if counts_text else 0
        elif isinstance(item, int | float) or depth == _DEEPEST:
            size += 1
        else:
            parts = columns[-1] if (columns := columns_of(item)) else attributes(item).values()
            pending += ((part, depth + 1) for part in parts)
    return size
