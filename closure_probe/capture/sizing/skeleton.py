"""The one real pickle of a submission: all of it but its data, which is left as gaps.

A submission is pickled once, before it is measured, and that pickle is what is sent. It is written
as Ray would have written it, except for the *gaps*: tensors, arrays and the like. How those travel
is decided later. Ray's pickler may write them after all, or they may go to the object store
without being copied, or to the pickler of a process pool. A gap is written as one of pickle's
out-of-band buffers, for which the unpickler takes any object.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import operator
import pickle
import pickletools
import types
from collections.abc import Callable, Iterator, Mapping
from pickle import PickleBuffer
from typing import Any, NamedTuple

from closure_probe.capture.objects import polars_frames
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.pickling import needs_own_pickler
from closure_probe.capture.sizing.counter import length_of
from closure_probe.capture.sizing.reducer import Changes, is_ordinary, plain_reduction
from closure_probe.capture.sizing.reductions import Guess, Loan, Reductions, as_nothing
from closure_probe.compat import ray_core, ray_tensors, ray_tune, torch_storages, torch_tensors
from closure_probe.compat.names import loaded_class
from closure_probe.compat.picklers import new_pickler, plain_pickler
from closure_probe.shipping import Deferred
from closure_probe.worker import loader
from closure_probe.worker.parcel import SMALL_BYTES

GapTest = Callable[[Any], bool]
Gaps = Callable[[type], GapTest | None]
"""From a class to the test of whether an instance is a gap, or to None if no instance is."""

Substitute = Callable[[Any], tuple[Any, ...] | str | None]
"""From an object to the reduction or name that is to take its place, or to None."""

TINY_BYTES = 1024
"""Smaller data is never pooled: its Python objects would be about as large."""

_MOST_NOTED = 2000  # instances of one class


class Skeleton(NamedTuple):
    root: Any
    pieces: list[Any]
    """The pickle, as the pickler wrote it. A large `bytes` is a piece, and is not copied."""
    gaps: list[Any]
    noted: dict[type, list[Any]]
    """The objects in it other than built-in data, up to some thousands of each class."""
    references: bytes
    """A pickle of all those objects that continues the first, and so has only their memo slots."""
    has_twins: bool = False
    """Whether it has persistent ids, which `pickle.loads` refuses."""

    @property
    def length(self) -> int:
        return sum(map(length_of, self.pieces))

    def to_bytes(self) -> bytes:
        return b"".join(
            piece.raw() if type(piece) is PickleBuffer else piece for piece in self.pieces
        )

    def reduction(self) -> tuple[Any, ...]:
        """A reduction that loads as the root. The pickler that gets it writes the gaps."""
        if self.has_twins:
            return loader.load, (self.to_bytes(), self.gaps, {})
        load = functools.partial(pickle.loads, buffers=self.gaps) if self.gaps else pickle.loads
        return load, (self.to_bytes(),)

    def deferred(self) -> Deferred:
        """An object that loads as the root."""
        load, args = self.reduction()
        return Deferred(load, *args)

    def objects(self) -> Iterator[Any]:
        return (obj for some in self.noted.values() for obj in some)

    def landmarks(self, named: Mapping[int, tuple[object, str]]) -> dict[int, str]:
        """The path of each `named` object by its memo slot, for an error in loading to name."""
        if not named or not self.references:
            return {}
        steps = pickletools.genops(io.BytesIO(self.references))
        slots = [arg for code, arg, _ in steps if code.name.endswith("BINGET")]
        pairs = zip(slots, self.objects(), strict=True)
        return {
            slot: named[id(obj)][1] for slot, obj in pairs if slot is not None and id(obj) in named
        }


@dataclasses.dataclass
class FirstPass:
    """What pickling a submission once has left us with, to hand on in place of a second time."""

    record: Reductions = dataclasses.field(default_factory=Reductions)
    skeleton: Skeleton | None = None
    """None if it could not be pickled, or if a repair has since changed what is to be sent."""

    @classmethod
    def closed(cls, guess: Guess = as_nothing) -> FirstPass:
        """For code that Ray will not pickle next, so that its pickling code must not run."""
        return cls(Reductions(closed_with=guess))

    def lent(self, *, whole: bool = False) -> Loan:
        """Have Ray's next pickle use this one, which is then forgotten.

        With `whole`, Ray gets the skeleton when it comes to the root. That suits a pickle in which
        nothing else refers to what the root holds. Otherwise it gets the recorded reductions.
        """
        skeleton, loan = self.skeleton, self.record.lent()
        if whole and skeleton and (not loan.is_empty or skeleton.length >= SMALL_BYTES):
            loan = Loan.of_one(skeleton.root, skeleton.reduction())
        self.forget()
        return loan

    def forget(self) -> None:
        self.record.forget()
        self.skeleton = None


class _Treatment(NamedTuple):
    """What to ask about the instances of one class. Asking about all would double the time."""

    may_change: bool
    is_gap: GapTest | None
    can_be_left: bool
    """Whether the pickler, once it has been left one instance, can be left all."""


class SkeletonMaker:
    """Pickles under one set of changes, as often as it is asked to."""

    def __init__(
        self,
        gaps: Gaps,
        changes: Changes | None = None,
        substitute: Substitute | None = None,
    ) -> None:
        """`substitute` is asked first about each object other than built-in data."""
        self._changes, self._gaps, self._substitute = changes or Changes(), gaps, substitute
        self._treatments: dict[type, _Treatment] = {}
        self._ordinary: set[type] = set()

    def make(self, root: object, record: Reductions, *, has_landmarks: bool = False) -> Skeleton:
        """Pickle `root` with the reductions in `record`. Raises what pickling raises."""
        pieces, gaps, noted = list[Any](), list[Any](), dict[type, list[Any]]()
        offered: dict[int, tuple[PickleBuffer, object]] = {}
        ordinary, plain = self._ordinary, plain_pickler()
        table = plain.dispatch_table

        def is_in_band(buffer: PickleBuffer) -> bool:
            if gap := offered.pop(id(buffer), None):
                gaps.append(gap[1])
            return not gap

        def plainly(obj: Any) -> Any:
            reduced = plain.reducer_override(obj)
            return record.of(obj, table) if reduced is NotImplemented else reduced

        def override(obj: Any) -> Any:
            cls = type(obj)
            if (some := noted.get(cls)) is None:
                noted[cls] = [obj]
            elif len(some) < _MOST_NOTED:
                some.append(obj)
            if cls in ordinary and not isinstance(obj, types.FunctionType):
                return NotImplemented
            may_change, is_gap, can_be_left = self._treatments.get(cls) or self._learn(cls, table)
            if self._substitute and (reduced := self._substitute(obj)):
                return reduced
            if may_change:
                whole = functools.partial(plain_reduction, override=plainly, dispatch_table=table)
                if reduced := self._changes.reduce(obj, whole):
                    return reduced
            if is_gap and is_gap(obj):
                marker = PickleBuffer(bytearray())
                offered[id(marker)] = marker, obj
                return operator.getitem, ((marker,), 0)
            reduced = plainly(obj)
            if reduced is NotImplemented and can_be_left:
                ordinary.add(cls)
            return reduced

        twins = self._changes.twins
        pickler = new_pickler(pieces.append, override, is_in_band, twins=twins)
        with record.reopened():
            pickler.dump(root)
        skeleton = Skeleton(root, pieces.copy(), gaps, noted, b"", bool(twins))
        if has_landmarks:  # copying the pickler's memo could take gigabytes
            pieces.clear()
            pickler.dump(list(skeleton.objects()))
            skeleton = skeleton._replace(references=b"".join(pieces))
        return skeleton

    def _learn(self, cls: type, table: Any) -> _Treatment:
        """Whatever a reducer in the pickler's table does to data, it is to do it here, and once."""
        registered = None if package_of(cls.__module__) == "ray" else table.get(cls)
        is_customised = registered and not ray_tensors.is_zero_copy(registered)
        may_change = self._changes.may_change(cls)
        is_gap = None if is_customised else self._gaps(cls)
        can_be_left = is_ordinary(cls) and not (may_change or is_gap or self._substitute)
        treatment = self._treatments[cls] = _Treatment(may_change, is_gap, can_be_left)
        return treatment


def _data_gaps(cls: type, smallest_array: int = 0) -> GapTest | None:
    """Tensors and arrays. One that holds Python objects is no gap, since those may be anyone's."""
    if cls is loaded_class("numpy.ndarray") or cls is loaded_class("numpy.memmap"):
        return lambda array: array.nbytes >= smallest_array and not array.dtype.hasobject
    if cls is loaded_class("torch.Tensor") or cls is loaded_class("torch.nn.Parameter"):
        return lambda tensor: not vars(tensor)
    return None


def gaps_for_ray(*, shares_small: bool = False) -> Gaps:
    """All that workers could share, and what Ray pickles differently from one moment to another."""
    smallest = TINY_BYTES if shares_small else SMALL_BYTES

    def test_for(cls: type) -> GapTest | None:
        if cls is loaded_class("pyarrow.Buffer"):
            return lambda buffer: buffer.size >= smallest
        if cls is loaded_class("polars.DataFrame"):
            return polars_frames.is_shareable
        if torch_tensors.is_storage_class(cls):
            return torch_tensors.is_storage
        if ray_core.is_handle_class(cls) or ray_tune.is_parameter_registry(cls):
            return lambda _: True
        return _data_gaps(cls, smallest)

    return test_for


def gaps_for_any_pickler(cls: type) -> GapTest | None:
    """What the pickler of a pool may send in a way of its own."""
    if torch_tensors.is_storage_class(cls):  # that of `multiprocessing` refuses one on a GPU
        return lambda storage: torch_storages.untyped(storage).device.type == "cpu"
    return (lambda _: True) if needs_own_pickler(cls) else _data_gaps(cls)
