"""What torch's profiler reports, as plain data."""

from __future__ import annotations

import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Operator(NamedTuple):
    """An operator that Python called, or one node of a backward pass."""

    name: str
    time_ns: int
    sequence: int | None
    """For a backward node, the number it got in forward, or -1 if it has none."""
    thread: int | None = None
    """The thread that gave that number, if it is not the recording's own."""


@dataclass(slots=True, eq=False)
class MemoryRecord:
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
    reserved: int = 0
    """For one that failed on a GPU, what the allocator had taken from the device."""
    form: Form | None = None
    """Its shape and dtype, which may become known only in a later segment."""
    copies_repeats: bool = False
    """Whether it is a copy of a view that shows the same elements several times."""
    is_broadcast: bool = False
    """Whether an elementwise operator made it from arguments that are all far smaller."""
    readers: tuple[Operator, ...] = ()
    """The first few operators of a forward pass that made something from it."""


# The shapes and dtypes of allocations, from the arguments of operators.
#
# Torch's profiler records no operator's result. But nearly every result is soon an argument of
# another operator, where it is known by the address of its storage.

NAMES = (
    "torch:_C._profiler._TensorMetadata.storage_data_ptr",
    "torch:_C._profiler._ExtraFields_TorchOp.inputs",
)

_MOST_READERS = 4
ROUNDING, LARGEST_SMALL = 512, 2**20
"""A GPU allocation is rounded up to 512 bytes. One above 1 MiB may also keep up to 1 MiB extra."""


def form_of(sizes: Any, dtype: Any, record: MemoryRecord) -> Form | None:
    """The shape and dtype of a tensor, or None unless the tensor fills all of `record`."""
    size = record.size
    slack = 1 if record.device == "cpu" else slack_of(size)
    if not 0 <= size - math.prod(sizes) * dtype.itemsize < slack:
        return None
    return Form(tuple(sizes), name_of(dtype))


def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def slack_of(size: int) -> int:
    return ROUNDING + LARGEST_SMALL if size > LARGEST_SMALL else ROUNDING


def is_workspace_size(size: int) -> bool:
    """Whether cuBLAS or cuBLASLt may have asked for `size`: by default, on Hopper, or as told."""
    told = re.findall(r":(\d+):(\d+)", os.getenv("CUBLAS_WORKSPACE_CONFIG", ""))
    kibibytes = (4096 * 2 + 16 * 8, 4096 * 8, 1024, sum(int(a) * int(b) for a, b in told))
    return any(0 <= size - 1024 * asked < slack_of(size) for asked in kibibytes if asked)


class Forms:
    """Fills in the `form` and the `readers` of allocations. Show it events in order."""

    def __init__(self) -> None:
        self._waiting: dict[int | None, MemoryRecord] = {}
        self._live: dict[int | None, MemoryRecord] = {}
        self._metadata = sys.modules["torch"]._C._profiler._TensorMetadata

    def on_record(self, record: MemoryRecord) -> None:
        if record.size > 0:
            self._waiting[record.address] = self._live[record.address] = record
        else:
            self._waiting.pop(record.address, None)
            self._live.pop(record.address, None)

    def on_reader(self, operator: Operator, event: Any) -> None:
        """Note that `operator`, whose event this is, has begun to allocate."""
        for tensor in self._arguments(event):
            record = self._live.get(tensor.storage_data_ptr)
            if record and len(record.readers) < _MOST_READERS and operator not in record.readers:
                record.readers += (operator,)

    def on_operator(self, event: Any) -> None:
        if waiting := self._waiting:
            for tensor in self._arguments(event):
                record = waiting.get(tensor.storage_data_ptr)
                if record and (form := form_of(tensor.sizes, tensor.dtype, record)):
                    record.form = form
                    del waiting[record.address]

    def guess(self, record: MemoryRecord, maker: Any) -> Form | None:
        """Guess the form of a result that nothing has read, from an argument of the same size."""
        forms = (form_of(t.sizes, t.dtype, record) for t in self._arguments(maker))
        return next(filter(None, forms), None)

    def repeats_elements(self, clone: Any) -> bool:
        """Whether a clone's source shows elements twice, as `expand` and `unfold` make it."""
        for source in self._arguments(clone):
            steps = zip(source.sizes, source.strides, strict=False)
            extent = 1 + sum((size - 1) * stride for size, stride in steps)
            return bool(source.strides) and math.prod(source.sizes) >= 1.5 * extent
        return False

    def broadcasts(self, operator: Any) -> bool:
        """Whether an elementwise operator's result has many times the elements of any argument."""
        tensors = list(self._arguments(operator))
        axes = itertools.zip_longest(*(reversed(tensor.sizes) for tensor in tensors), fillvalue=1)
        # An argument that `expand` has stretched counts as what it was before.
        own = (math.prod(itertools.compress(tensor.sizes, tensor.strides)) for tensor in tensors)
        return math.prod(map(max, axes)) >= 4 * max(own, default=1)

    def _arguments(self, event: Any) -> Iterator[Any]:
        for argument in event.extra_fields.inputs:
            if type(argument) is self._metadata:
                yield argument
            elif type(argument) is list:
                yield from argument
