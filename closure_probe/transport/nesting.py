"""Pickle an object with cloudpickle, in a form that goes inside the pickle of any other pickler.

Arrays, tensors and handles are left out as gaps, and handed to the outer pickler beside our bytes.
So it can still map them, share them or send them out of band. A gap is written as one of pickle's
out-of-band buffers, for which the unpickler takes any object.
"""

from __future__ import annotations

import functools
import io
import operator
import pickle
from pickle import PickleBuffer
from typing import Any, NamedTuple

import cloudpickle

from closure_probe.capture.objects.handles import needs_own_pickler
from closure_probe.capture.objects.pickling import PROTOCOL
from closure_probe.capture.sizing.changes import plain_reduction
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a, loaded_class
from closure_probe.repair.plan import Plan

_LOADING = (
    "(pickle := __import__('pickle')).loads(modules) or "
    "type('Loader', (pickle.Unpickler,), {'persistent_load': lambda _, twin: twin})"
    "(__import__('io').BytesIO(data), buffers=gaps).load()"
)
_DATA = ("numpy.ndarray", "numpy.memmap", "torch.Tensor", "torch.nn.Parameter")
_plain_override = cloudpickle.Pickler.reducer_override


class _Interest(NamedTuple):
    """What to ask about the instances of one class. Asking about all would double the time."""

    may_change: bool
    may_be_gap: bool


class Nester:
    """Pickles under one plan, as often as it is asked to."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._pickler_class = plan.swapping(_Pickler)
        self._modules = pickle.dumps(plan.with_sources(None))
        """Loading this makes the modules that we send along importable."""
        self._interests: dict[type, _Interest] = {}

    def reduce(self, obj: object) -> tuple[Any, ...]:
        """A reduction that loads as `obj`, and needs only cloudpickle to do so."""
        file, gaps, offered = io.BytesIO(), list[object](), dict[int, tuple[object, object]]()

        def is_in_band(buffer: PickleBuffer) -> bool:
            if gap := offered.pop(id(buffer), None):
                gaps.append(gap[1])
            return not gap

        pickler = self._pickler_class(file, PROTOCOL, is_in_band)
        pickler.plan, pickler.interests, pickler.offered = self.plan, self._interests, offered
        pickler.dump(obj)
        return eval, (_LOADING, {"modules": self._modules, "data": file.getvalue(), "gaps": gaps})


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    plan: Plan
    interests: dict[type, _Interest]
    offered: dict[int, tuple[object, object]]
    """By the `id` of each gap's marker: that marker, and the object that it stands for."""

    def reducer_override(self, obj: Any) -> Any:
        if (interest := self.interests.get(cls := type(obj))) is None:
            may_be_gap = _is_data(obj) or needs_own_pickler(cls)
            interest = self.interests[cls] = _Interest(self.plan.may_change(cls), may_be_gap)
        if interest.may_change and (reduction := self.plan.reduce(obj, self._reduce_plainly)):
            return reduction
        if interest.may_be_gap and _is_gap(obj):
            marker = PickleBuffer(bytearray())
            self.offered[id(marker)] = marker, obj
            return operator.getitem, ((marker,), 0)
        return _plain_override(self, obj)

    def _reduce_plainly(self, obj: Any) -> Any:
        override = functools.partial(_plain_override, self)
        return plain_reduction(obj, override, self.dispatch_table, PROTOCOL)


def _is_gap(obj: Any) -> bool:
    """Data that holds Python objects is no gap, since those may need cloudpickle or repair."""
    if type(obj).__name__ in ("ndarray", "memmap"):
        return not obj.dtype.hasobject
    if torch_tensors.is_storage(obj):
        return bool(torch_tensors.untyped(obj).device.type == "cpu")
    return not (is_a(obj, "torch.Tensor") and vars(obj))


def _is_data(obj: Any) -> bool:
    return type(obj) in map(loaded_class, _DATA) or torch_tensors.is_storage(obj)
