"""What pickle writes for one object: some opcodes of its own, and the objects that it holds."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from closure_probe.capture.sizing.counter import Omit
from closure_probe.capture.sizing.reducer import NOTHING, Reducer, Reduction
from closure_probe.errors import describe_error

LONG = 512
"""A container with more items than this is sampled."""

_SAMPLE = 100
_GOLDEN_RATIO = 0.618034
_BATCH = 1000  # items between a MARK and its APPENDS or SETITEMS


class Row:
    """The items of a long container, of which only the `picks` are looked at in Python."""

    __slots__ = ("columns", "length", "picks")

    def __init__(self, *columns: Sequence[Any]) -> None:
        self.columns = columns
        """The items, or a dict's keys and its values."""
        self.length = min(map(len, columns))
        self.picks: dict[int, list[Any]] = {}
        """By position, what each column has there."""

    def pick(self, position: int) -> None:
        # A slice, because another thread may have shortened the list.
        self.picks[position] = [
            x for column in self.columns for x in column[position : position + 1]
        ]

    def pick_sample(self) -> None:
        """Pick a sample in strides of the golden ratio, so that any first few are spread evenly.

        The stride has no small factor. With one, the sample could lie wholly inside or outside a
        slice such as `[::2]`, and misjudge how much the two share.
        """
        stride = int(self.length * _GOLDEN_RATIO)
        while math.gcd(stride, 30 * self.length) != 1:
            stride += 1
        for step in range(_SAMPLE):
            self.pick(step * stride % self.length)


class Layout:
    """How pickle writes one object: the bytes of its opcodes, and its parts in order."""

    __slots__ = ("after", "before", "failure", "module", "obj", "reduction", "rows", "size")

    def __init__(self, obj: object) -> None:
        self.obj = obj
        self.size = 0
        """The bytes of its own opcodes."""
        self.before: Sequence[Any] = ()
        """What is written before the object gets its slot in pickle's memo."""
        self.after: list[Any] = []
        self.rows: tuple[Row, ...] = ()
        self.reduction: Reduction | None = None
        """Built-in data and what is pickled by name have none."""
        self.module: str | None = None
        """Where it is imported from, if it is pickled by name."""
        self.failure: str | None = None
        """Why it cannot be pickled."""

    def later_parts(self) -> list[Any]:
        """The parts that are written after the object has its memo slot: picks, then `after`."""
        picked = (pick for row in self.rows for pick in row.picks.values())
        return [*itertools.chain.from_iterable(picked), *self.after] if self.rows else self.after


def lay_out(obj: Any, reducer: Reducer, omit: Omit | None, longest: float = LONG) -> Layout:
    """The layout of anything but an atom or a leaf. Containers above `longest` are sampled."""
    layout, cls = Layout(obj), type(obj)
    obj = reducer.changes.twins.get(id(obj), obj)
    if cls in (tuple, frozenset):
        layout.size = 1 if cls is tuple and len(obj) <= 3 else 2
        _add_items(layout, longest, obj if cls is tuple else list(obj))
        layout.before, layout.after = layout.after, []
    elif cls in (list, set):
        layout.size = 1 + _batch_size(len(obj))
        _add_items(layout, longest, obj if cls is list else list(obj))
    elif cls is dict:
        layout.size = 1 + _batch_size(len(obj))
        _add_items(layout, longest, *map(list, (obj, obj.values())))  # no thread runs in between
    else:
        _add_object(layout, _reduced(layout, reducer, omit), longest)
    return layout


def _add_items(layout: Layout, longest: float, *columns: Sequence[Any]) -> None:
    if len(columns[0]) > longest:
        layout.rows += (row := Row(*columns),)
        row.pick_sample()
    elif len(columns) == 1:
        layout.after += columns[0]
    else:
        layout.after += itertools.chain.from_iterable(zip(*columns, strict=False))


def _reduced(layout: Layout, reducer: Reducer, omit: Omit | None) -> Reduction | str:
    try:
        if omit and omit(layout.obj):
            return NOTHING
        return retried(lambda: reducer.reduce(layout.obj))
    except Exception as error:
        layout.failure = describe_error(error)
        return NOTHING


def _add_object(layout: Layout, reduced: Reduction | str, longest: float) -> None:
    layout.size = 1
    if isinstance(reduced, str):
        layout.module = pickle.whichmodule(layout.obj, reduced)  # type: ignore[attr-defined]
        layout.before = layout.module, reduced
        return
    function, args, state, items, pairs, setter = layout.reduction = reduced
    name = getattr(function, "__name__", None)
    if name == "__newobj__" and args:
        layout.before = args[0], args[1:]
    else:
        layout.before = args if name == "__newobj_ex__" else (function, args)
    if items:
        layout.size += _batch_size(len(items))
        _add_items(layout, longest, items)
    if pairs:
        layout.size += _batch_size(len(pairs) // 2)
        _add_items(layout, longest, pairs[::2], pairs[1::2])
    if state is not None:
        layout.size += 3 if setter else 1
        layout.after += (setter, layout.obj, state) if setter else (state,)


def _batch_size(count: int) -> int:
    return 1 if count == 1 else 2 * -(-count // _BATCH)


def _int_size(number: int) -> int:
    if 0 <= number < 2**16:
        return 2 if number < 2**8 else 3
    if -(2**31) <= number < 2**31:
        return 5
    length = max(number, ~number).bit_length() // 8 + 1
    return length + (2 if length < 2**8 else 5)


def _data_size(length: int) -> int:
    return length + (2 if length < 2**8 else 5 if length < 2**32 else 9)


def _text_size(text: str) -> int:
    return _data_size(len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass")))


def _buffer_size(buffer: Any) -> int:
    with memoryview(buffer) as view:
        return _data_size(view.nbytes) if view.readonly else view.nbytes + 9


ATOM_SIZES: dict[type, Callable[[Any], int]] = {
    int: _int_size,
    float: lambda _: 9,
    bool: lambda _: 1,
    type(None): lambda _: 1,
}
"""Atoms have no identity in a pickle. Their bytes go to whatever holds them."""

LEAF_SIZES: dict[type, Callable[[Any], int]] = {
    str: _text_size,
    bytes: _buffer_size,
    bytearray: _buffer_size,
    pickle.PickleBuffer: _buffer_size,
}
"""Leaves have an identity, and hold nothing."""


# Try again where another thread has changed a container under us.

T = TypeVar("T")

_RETRIES = 5


def retried(work: Callable[[], T]) -> T:
    """The result of `work`, which is repeated while it fails with a change during iteration.

    That is possible wherever Python runs between making an iterator and draining it, as it does for
    an `OrderedDict`. `dumps` then fails too, but we make more passes, and would fail more often.
    """
    for _ in range(_RETRIES):
        try:
            return work()
        except RuntimeError as error:
            if "during iteration" not in str(error):
                raise
    return work()
