"""What `portable` returns: it acts as the object, and has a `Sender` pickle that object."""

from __future__ import annotations

import contextlib
import copy
import operator
import pickle
import sys
import threading
import types
from typing import Any, NamedTuple

import wrapt

from closure_probe.capture.sizing.skeleton import FirstPass, Skeleton, SkeletonMaker
from closure_probe.compat import picklers
from closure_probe.guards.decision import Pack, decide
from closure_probe.guards.examination import skeleton_maker
from closure_probe.guards.session import Terms
from closure_probe.repair.plan import RepairPlan
from closure_probe.report import Report
from closure_probe.routes import PORTABLE
from closure_probe.settings import Settings
from closure_probe.shipping import Deferred, after


class Portable(wrapt.AutoObjectProxy[Any]):
    """Wrapt keeps the attributes that begin with `_self_` on the wrapper, and forwards all else."""

    closure_probe_pickles_others = True  # see `reductions.PICKLES_OTHERS`

    def __new__(cls, obj: object, settings: Settings) -> Any:
        return super().__new__(cls, obj)

    def __init__(self, obj: object, settings: Settings) -> None:
        super().__init__(obj)
        self._self_sender = Sender(obj, settings)
        self._self_methods: dict[str, Portable] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Cloudpickle would take apart whatever passes for a function, and never ask us."""
        is_cloudpickle = "cloudpickle" in sys._getframe(1).f_globals.get("__name__", "")
        return Portable if is_cloudpickle else self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        """The object's own methods are portable too, as in `pool.map(wrapper.predict, rows)`."""
        value = getattr(self.__wrapped__, name)
        if type(value) is not types.MethodType or value.__self__ is not self.__wrapped__:
            return value
        if name not in self._self_methods or self._self_methods[name].__wrapped__ != value:
            self._self_methods[name] = Portable(value, self._self_sender.settings)
        return self._self_methods[name]

    def __getitem__(self, key: object) -> Any:
        """Only one that is written in Python lets a `for` loop go through a map-style dataset."""
        return self.__wrapped__[key]

    def __reduce_ex__(self, protocol: object = None) -> tuple[Any, ...]:
        return self._self_sender.reduce()

    __reduce__ = __reduce_ex__

    def __copy__(self) -> Portable:
        return Portable(copy.copy(self.__wrapped__), self._self_sender.settings)

    def __deepcopy__(self, memo: dict[int, object]) -> Portable:
        return Portable(copy.deepcopy(self.__wrapped__, memo), self._self_sender.settings)


# Decide on a `portable` object at its first pickle, and pack it at each.


class _Known(NamedTuple):
    """What the last measurement has settled, for the pickles that follow it."""

    plan: RepairPlan
    rebuilt_classes: set[type]
    maker: SkeletonMaker
    modules: bytes | None
    """A pickle whose loading makes the modules that we send along importable."""

    def reduction(self, skeleton: Skeleton) -> tuple[Any, ...]:
        """The outer pickler gets the gaps, so it can still map them or send them out of band."""
        load, args = skeleton.reduction()
        return after(Deferred(pickle.loads, self.modules), load) if self.modules else load, args


class Sender:
    def __init__(self, obj: object, settings: Settings) -> None:
        self._obj, self.settings = obj, settings
        self._lock = threading.RLock()  # pools pickle in threads of their own
        self._terms, self._is_busy = Terms(settings, [], set()), False
        self._told: Report | None = None
        self._known: _Known | None = None

    def reduce(self) -> tuple[Any, ...]:
        with self._lock:
            if self._is_busy:  # the object holds its own wrapper, and our pickler has come to that
                return self._as_it_is()
            self._is_busy = True
            try:
                with picklers.without_ray():
                    return self._reduce()
            finally:
                self._is_busy = False

    def _reduce(self) -> tuple[Any, ...]:
        first_pass = FirstPass()
        if (known := self._known) and known.plan.renew():
            with contextlib.suppress(Exception):  # it has gained what the plan does not cover
                skeleton = known.maker.make(self._obj, first_pass.record)
                if known.plan.rebuilt_classes <= known.rebuilt_classes:
                    return known.reduction(skeleton)
        self._known = None
        decision = decide(
            self._obj, PORTABLE, first_pass=first_pass, terms=self._terms, told=self._told
        )
        if not isinstance(decision, Pack):
            return self._as_it_is()
        self._told, plan = decision.report, decision.examination.plan
        maker = skeleton_maker(PORTABLE, self.settings, plan)
        modules = pickle.dumps(plan.with_sources(None)) if plan.sends_modules else None
        self._known = known = _Known(plan, plan.rebuilt_classes, maker, modules)
        return known.reduction(first_pass.skeleton or maker.make(self._obj, first_pass.record))

    def _as_it_is(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._obj,), 0)
