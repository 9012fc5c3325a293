"""Pickle a `portable` object inside the pickle of any other pickler, which we call the outer one.

What the outer pickler can send must arrive as it would without us. Arrays, tensors and handles are
gaps in our pickle, and are handed to it. The hard case is the functions and classes of the script:

- A cloudpickler, as in joblib, Dask, Spark and Ray, sends them by value. So do we, with the same
  copy of cloudpickle, so that a class in our pickle is also the class in its own.
- Any other pickler sends their names. So do we, where a child of `multiprocessing` surely has the
  name. For any other name we send two pickles, and the one by name is loaded if it can be.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import multiprocessing.context
import operator
import pickle
import sys
import threading
import types
from collections.abc import Container
from typing import Any, NamedTuple

import cloudpickle

from closure_probe.advice.reads import functions_behind
from closure_probe.advice.submissions import data_read_by
from closure_probe.capture.objects import scripts
from closure_probe.capture.objects.importable import (
    changed_since_import,
    goes_by_name,
    is_found_by_name,
    package_of,
)
from closure_probe.capture.objects.pickling import needs_own_pickler
from closure_probe.capture.objects.wrappers import is_class
from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.capture.sizing.skeleton import (
    FirstPass,
    Skeleton,
    SkeletonMaker,
    gaps_for_any_pickler,
)
from closure_probe.compat import picklers
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.guards import notices
from closure_probe.guards.decision import Pack, decide
from closure_probe.guards.session import Terms
from closure_probe.repair.plan import RepairPlan
from closure_probe.report import Report
from closure_probe.routes import PORTABLE
from closure_probe.settings import Settings
from closure_probe.shipping import Deferred, after
from closure_probe.worker.loader import load_by_name_or_value

Reduction = tuple[Any, ...]

_NAMED_CLASSES = (types.FunctionType, type(functools.cache(len)))
_SPAWNERS = ("popen_spawn_posix", "popen_spawn_win32", "popen_forkserver")


class _Outer(NamedTuple):
    """What we know of the outer pickler."""

    pickler_class: Any
    """Ours, to go with it."""
    sends_names: bool = False
    is_multiprocessing: bool = False


_outer: contextvars.ContextVar[_Outer | None] = contextvars.ContextVar("outer", default=None)


class _Known(NamedTuple):
    """What the last measurement has settled, for the pickles that follow it."""

    outer: _Outer
    plan: RepairPlan
    rebuilt_classes: set[type]
    maker: SkeletonMaker
    naming_maker: SkeletonMaker
    """It writes every name that the script has."""
    modules: bytes | None
    """A pickle whose loading makes the modules that we send along importable."""


class Sender:
    """Decides on one object at its first pickle, and again if it gains what cannot travel."""

    def __init__(self, obj: object, settings: Settings) -> None:
        self._obj, self.settings = obj, settings
        self._lock = threading.RLock()  # pools pickle in threads of their own
        self._terms, self._is_busy = Terms(settings, [], set()), False
        self._told: Report | None = None
        self._known: _Known | None = None

    def reduce(self) -> Reduction:
        outer = _outer.get() or _find_outer()
        with self._lock:
            if self._is_busy:  # the object holds its own wrapper, and our pickler has come to that
                return self._as_it_is()
            self._is_busy, token = True, _outer.set(outer)
            try:
                with picklers.using(outer.pickler_class):
                    return self._reduce(outer)
            finally:
                self._is_busy = False
                _outer.reset(token)

    def _reduce(self, outer: _Outer) -> Reduction:
        first_pass = FirstPass()
        if (known := self._known) and known.outer == outer and known.plan.renew():
            with contextlib.suppress(Exception):  # it has gained what the plan does not cover
                skeleton = known.maker.make(self._obj, first_pass.record)
                if known.plan.rebuilt_classes <= known.rebuilt_classes:
                    return self._packed(skeleton, known, first_pass.record)
        self._known = None
        try:
            decision = decide(
                self._obj, PORTABLE, first_pass=first_pass, terms=self._terms, told=self._told
            )
        except UnpicklableCaptureError:
            if outer.sends_names and (named := self._by_name_alone(first_pass.record)):
                return named
            raise
        if not isinstance(decision, Pack):
            return self._as_it_is()
        plan = decision.examination.plan
        self._known = known = _Known(
            outer,
            plan,
            plan.rebuilt_classes,
            SkeletonMaker(gaps_for_any_pickler, plan),
            SkeletonMaker(gaps_for_any_pickler, plan, _by_name),
            pickle.dumps(plan.with_sources(None)) if plan.sends_modules else None,
        )
        skeleton = first_pass.skeleton or known.maker.make(self._obj, first_pass.record)
        if self._told is None and outer.is_multiprocessing:
            _log_changed_globals(skeleton, decision.report)
        self._told = decision.report
        return self._packed(skeleton, known, first_pass.record)

    def _packed(self, skeleton: Skeleton, known: _Known, record: Reductions) -> Reduction:
        load, args = skeleton.reduction()
        if known.outer.sends_names and not all(map(goes_by_name, _of_script(skeleton))):
            named = known.naming_maker.make(self._obj, record)
            if _can_send(skeleton, besides=named):
                names = [code.__qualname__ for code in _of_script(named)]
                load, args = load_by_name_or_value, (names, named.reduction(), (load, args))
            else:
                load, args = named.reduction()
        return after(Deferred(pickle.loads, known.modules), load) if known.modules else load, args

    def _by_name_alone(self, record: Reductions) -> Reduction | None:
        """For an object that pickles as long as the script's code, with its globals, stays here."""
        if self.settings.leave:
            return None
        with contextlib.suppress(Exception):
            maker = SkeletonMaker(gaps_for_any_pickler, substitute=_by_name)
            return maker.make(self._obj, record).reduction()
        return None

    def _as_it_is(self) -> Reduction:
        return operator.getitem, ((self._obj,), 0)


def _find_outer() -> _Outer:
    """Tell the outer pickler by the nearest frame that is not ours, which is that of its `dump`."""
    frame = sys._getframe()
    while frame.f_back and package_of(frame.f_globals.get("__name__", "")) == "closure_probe":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    if "cloudpickle" in module:
        bases = type(frame.f_locals.get("self")).__mro__
        return _Outer(next((b for b in bases if b.__module__ == module), cloudpickle.Pickler))
    if module == "multiprocessing.reduction":
        return _Outer(_naming(scripts.names_in_children(sys.modules["__main__"])), True, True)
    return _Outer(_naming(frozenset()), sends_names=True)


@functools.cache
def _naming(names: frozenset[str]) -> Any:
    """A cloudpickler that writes those top-level names of the script, and not their code."""

    class NamingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        __module__ = cloudpickle.Pickler.__module__  # `picklers.by_value` looks there
        by_name = staticmethod(functools.partial(_by_name, among=names))

        def reducer_override(self, obj: Any) -> Any:
            reduced = self.by_name(obj)
            if type(reduced) is str:
                return NotImplemented
            return reduced or super().reducer_override(obj)

    return NamingPickler


def _by_name(obj: Any, among: Container[str] | None = None) -> Reduction | str | None:
    """How `pickle` writes a function or class of the script, or a class method. Otherwise None."""
    if type(obj) is types.MethodType and is_class(owner := obj.__self__):
        is_named = _by_name(owner, among) or goes_by_name(owner)
        return obj.__reduce__() if is_named and getattr(owner, obj.__name__, None) == obj else None
    if not _is_of_script(obj):
        return None
    name: str = obj.__qualname__
    return name if among is None or name.partition(".")[0] in among else None


def _is_of_script(obj: Any) -> bool:
    is_code = type(obj) in _NAMED_CLASSES or is_class(obj)
    return is_code and obj.__module__ == "__main__" and is_found_by_name(obj)


def _of_script(skeleton: Skeleton) -> list[Any]:
    """The functions and classes in a pickle that the script has under their names."""
    kinds = [cls for cls in skeleton.noted if issubclass(cls, (type, *_NAMED_CLASSES))]
    return [code for kind in kinds for code in skeleton.noted[kind] if _is_of_script(code)]


def _can_send(by_value: Skeleton, besides: Skeleton) -> bool:
    """False if the script's globals have a lock or a queue that a running pool can only inherit."""
    is_starting = multiprocessing.context.get_spawning_popen() is not None
    sent_anyway = set(map(id, besides.gaps))
    extra = {type(gap) for gap in by_value.gaps if id(gap) not in sent_anyway}
    return is_starting or not any(map(needs_own_pickler, extra))


def _log_changed_globals(skeleton: Skeleton, report: Report) -> None:
    """Name the globals that a spawned child will have as on import, and not as they are here."""
    if not any(f"multiprocessing.{name}" in sys.modules for name in _SPAWNERS):
        return
    script, named = sys.modules["__main__"], list(filter(goes_by_name, _of_script(skeleton)))
    bases = [base for cls in filter(is_class, named) for base in cls.__mro__]
    named += (member for base in bases for member in vars(base).values())
    inner = (function for code in named for function in functions_behind(code))
    functions = [function for function in inner if function.__globals__ is vars(script)]
    if functions and (changed := set(changed_since_import(script)) & {*data_read_by(functions)}):
        notices.log(
            f"closure_probe, on {report.name}: A spawned worker imports your script afresh, and so "
            f"lacks your changes to {', '.join(sorted(changed))}. Pass such values as arguments."
        )
