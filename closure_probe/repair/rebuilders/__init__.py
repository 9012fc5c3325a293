"""Decide how a worker can make an object anew. Read `rule.py` first.

There is one module for each library. Its `RULES` is keyed by a class's importable name, so that no
library is imported. An object that a rule refuses counts as unpicklable, and so is left behind.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.capture.sizing import loading
from closure_probe.capture.sizing.counter import count, pickled_size
from closure_probe.capture.sizing.graph import Graph
from closure_probe.capture.sizing.reducer import Reducer
from closure_probe.compat import ray_core
from closure_probe.compat.names import by_loaded_class
from closure_probe.display import printable, shorten
from closure_probe.errors import describe_error
from closure_probe.repair.rebuilders import (
    native_objects,
    open_files,
    python_objects,
    torch_objects,
    tqdm_objects,
)
from closure_probe.repair.rebuilders.rule import Rule
from closure_probe.worker import rebuilding

Repair = Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]] | None]
Reduction = tuple[Any, ...]

_BUILT_IN = {
    **native_objects.RULES,
    **open_files.RULES,
    **python_objects.RULES,
    **torch_objects.RULES,
    **tqdm_objects.RULES,
}
_LOOKS, _PAUSE_SECONDS = 10, 0.002
_LARGEST_REPAIR = 10**5
_registered: dict[type, Repair] = {}


def register_repair(cls: type, repair: Repair) -> None:
    """Have `repair=True` rebuild instances of `cls`, and of its subclasses, in the worker.

    `repair` takes an instance, and returns `(function, args)`: the worker calls `function(*args)`.
    It returns None for an instance that can travel as it is.
    """
    if not isinstance(cls, type) or not callable(repair):
        raise TypeError(
            "register_repair takes a class, and a function from its instances to (function, args)."
        )
    _registered[cls] = repair


class Rebuilders:
    """Applies the rules and the user's repairs to one submission. The nearest class wins.

    An object is asked about in each pass, and the first answer stands for all.
    """

    def __init__(self) -> None:
        self.met: dict[int, Any] = {}
        """By `id`, what has been rebuilt."""
        self.refusals: dict[int, tuple[object, str]] = {}
        """By `id`, what a rule has refused, with the reason."""
        self.faults: dict[type, Exception] = {}
        """What went wrong in users' own repairs."""
        self._by_class: dict[type, Rule | Repair] = {
            **by_loaded_class(_BUILT_IN),
            **native_objects.for_unnamed_classes(),
            **python_objects.for_unnamed_classes(),
            **torch_objects.for_unnamed_classes(),
            **_registered,
        }
        self._registered = _registered.copy()
        self._resolved: dict[type, Rule | Repair | None] = {}
        self._answers: dict[int, tuple[object, Reduction | None]] = {}
        self._makers: dict[object, Any] = {}
        self._plain, self._rebuilder = Reducer(), rebuilding.Rebuilder(os.getpid())

    @property
    def has_users_repairs(self) -> bool:
        return not all(isinstance(self.cover(type(obj)), Rule) for obj in self.met.values())

    def cover(self, cls: type) -> Rule | Repair | None:
        """The rule or repair for instances of `cls`, if there is one."""
        if cls not in self._resolved:
            nearest = next((self._by_class[b] for b in cls.__mro__ if b in self._by_class), None)
            if nearest is None and loading.trips_over_getattr(cls):
                nearest = python_objects.WRAPPER
            self._resolved[cls] = nearest
        return self._resolved[cls]

    def reduce(self, obj: Any) -> Reduction | None:
        """What rebuilds `obj`, or None to leave it to pickle. It raises if a rule refuses."""
        if id(obj) not in self._answers and id(obj) not in self.refusals:
            if isinstance(how := self.cover(type(obj)), Rule):
                rule = how.for_instance(obj)
                if rule and (rule.is_always_needed or not self._ray_can_pickle(obj)):
                    self._apply(rule, obj)
            elif how and (answer := self._apply_users(how, obj)):
                self._answers[id(obj)] = obj, answer
        if id(obj) in self.refusals:
            raise pickle.PicklingError(self.refusals[id(obj)][1])
        if id(obj) not in self._answers:
            return None
        self.met[id(obj)] = obj
        return self._answers[id(obj)][1]

    def look_inside(self, broken: Iterable[object]) -> bool:
        """Go past any pickling code that fails only in a pickler of its own. Say if one is new."""
        rule = python_objects.BY_ATTRIBUTES
        classes = {type(obj) for obj in broken if not self.cover(type(obj)) and rule.applies(obj)}
        self._resolved.update(dict.fromkeys(classes, rule))
        return bool(classes)

    def reduce_weak(self, ref: weakref.ref[Any]) -> Reduction:
        """What rebuilds a weak reference. Only the plan knows whether its target travels."""
        reduction = rebuilding.new_weak, (ref(), False)
        return tuple(self._rebuilder.loading(rebuilding.reduce_weak, reduction))

    def reconsider(self) -> bool:
        """Revise the answers that depend on other objects, now that all were met. Say if any did.

        A busy thread holds a lock only briefly, so all held locks get a few more looks, together. A
        scripted module that was met before its parent has to become a part of that parent.
        """
        held = [
            obj for obj, _ in self.refusals.values() if self.cover(type(obj)) is python_objects.LOCK
        ]
        refused = len(self.refusals)
        for _ in range(_LOOKS if held else 0):
            time.sleep(_PAUSE_SECONDS)
            for lock in held:
                if id(lock) in self.refusals and not python_objects.is_held(lock):
                    del self.refusals[id(lock)]
                    self._rebuild(python_objects.LOCK, lock)
        scripts = [
            o for o in self.met.values() if self.cover(type(o)) is torch_objects.SCRIPT_MODULE
        ]
        for script in scripts:
            del self._answers[id(script)]
        return len(self.refusals) < refused or bool(scripts)

    def renew(self) -> bool:
        """Forget all answers. Say if the user's repairs are the same, and all refusals stand."""
        if not self._answers and not self.refusals:
            return self._registered == _registered
        refused = [obj for obj, _ in self.refusals.values()]
        has_scripts = any(
            self.cover(type(o)) is torch_objects.SCRIPT_MODULE for o in self.met.values()
        )
        for answers in (self.met, self.refusals, self._answers):
            answers.clear()
        for obj in refused:
            with contextlib.suppress(pickle.PicklingError):
                self.reduce(obj)
        is_same = len(self.refusals) == len(refused) and self._registered == _registered
        return is_same and not has_scripts  # those need `reconsider`

    def difference(self, obj: object, graph: Graph) -> str | None:
        """How the worker's `obj` differs by design, if it does."""
        rule = self.cover(type(obj))
        return rule.difference(obj, graph) if isinstance(rule, Rule) else None

    def _ray_can_pickle(self, obj: object) -> bool:
        """It may have been taught to, as `serve.ingress` teaches it to pickle locks."""
        try:
            with ray_core.dry_run():
                count(obj, self._plain)
        except Exception:
            return False
        return True

    def _apply(self, rule: Rule, obj: Any) -> None:
        try:
            if reason := rule.obstacle(obj):
                raise pickle.PicklingError(reason)
            self._rebuild(rule, obj)
        except pickle.PicklingError as refusal:
            self.refusals[id(obj)] = obj, str(refusal)
        except Exception as error:
            cause = shorten(printable(" ".join(describe_error(error).split())), 160)
            self.refusals[id(obj)] = obj, f"it cannot be rebuilt ({cause})"

    def _rebuild(self, rule: Rule, obj: Any) -> None:
        reducer = rule.reducer
        if isinstance(reducer, type):
            reducer = self._makers.setdefault(reducer, reducer())
        reduction = reduce(obj) if (reduce := rule.first or reducer) else None
        if reducer:
            reduction = self._rebuilder.loading(reducer, reduction)
        self._answers[id(obj)] = obj, reduction

    def _apply_users(self, repair: Repair, obj: object) -> Reduction | None:
        """What a user's repair returns. A fault in it is noted, since measuring would hide it."""
        try:
            answer = repair(obj)
            if answer is not None and not (callable(answer[0]) and type(answer[1]) is tuple):
                raise TypeError("it must return (function, args) or None")
        except Exception as error:
            self.faults[type(obj)] = error
            raise
        if answer is None:
            return None
        if type(obj) not in self._makers:
            self._makers[type(obj)] = _sent_along(repair, type(obj))
        maker = self._makers[type(obj)]
        return (maker, (answer[0], *answer[1])) if maker else (answer[0], answer[1])


def _sent_along(repair: Any, cls: type) -> Any:
    """What has a worker pickle `cls` with `repair` too, or None if the repair cannot travel."""
    if goes_by_name(repair):
        repair = f"{repair.__module__}:{repair.__qualname__}"
    elif (pickled_size(repair) or _LARGEST_REPAIR) >= _LARGEST_REPAIR:
        return None
    return rebuilding.Registered(repair, cls.__name__)
