"""Make in a worker what pickle cannot carry, and let any pickler there pickle it again.

A *reducer* turns an object into `(make, args)` or `(make, args, state)`, as `__reduce__` does.
`make` is one of our `new_...` functions, which makes a new object. Or it is a function that finds
an object which the process already has, such as `import_module`.

Pickle asks `copyreg` about each object before it asks the object. So each class with a rebuilt
instance gets an entry there, which knows those instances and leaves all others as they were.
"""

import contextlib
import copyreg
import functools
import importlib
import os
import pickle
import pkgutil
import sys
import threading
import types
import weakref
from typing import Any

from closure_probe.shipping import Shipped, shipped

STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
_WIDGETS = ("container", "disp", "displayed")
_UNSET_IN_EXCEPTIONS = ("__suppress_context__", "obj", "message", "exceptions")
"""Pickle leaves out the first two. An exception group gets the others from its `args`."""
_weak_targets: list[object] = []


class Rebuilder:
    """Calls a reduction's `make`, and has the reducer pickle the result from then on."""

    def __init__(self, driver: int) -> None:
        self.driver = driver

    def reduce(self, reducer: Any, obj: object) -> Any:
        return self.loading(reducer, reducer(obj))

    def loading(self, reducer: Any, reduction: Any) -> Any:
        """A reduction that loads as `reduction` does. `reducer` is to pickle the result again."""
        return reduction and (self, (reducer, reduction[0], *reduction[1]), *reduction[2:])

    def __call__(self, reducer: Any, make: Any, *args: Any) -> Any:
        obj = make(*args)
        if type(make) is not Shipped and os.getpid() == self.driver:
            return obj  # the driver's own objects must pickle as they always did
        known, key = _reducers_of(type(obj)), id(obj)
        known[key] = functools.partial(self.reduce, reducer)
        try:
            weakref.finalize(obj, known.pop, key, None).atexit = False
        except TypeError:
            known[key].keeps_its_id_taken = obj
        return obj

    def __reduce__(self) -> Any:
        return shipped(Rebuilder), (self.driver,)


class Registered:
    """The same for a repair of the user's, which is a function or the name of one."""

    def __init__(self, repair: Any, class_name: str) -> None:
        self.repair, self.class_name = repair, class_name

    def reduce(self, obj: object) -> Any:
        is_name = type(self.repair) is str
        answer = (pkgutil.resolve_name(self.repair) if is_name else self.repair)(obj)
        can_write_code = "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")
        return (self, (answer[0], *answer[1])) if answer and (is_name or can_write_code) else answer

    def __call__(self, make: Any, *args: Any) -> Any:
        obj = make(*args)
        if type(obj).__name__ == self.class_name:
            _reducers_of(type(obj))["all"] = self.reduce
        return obj

    def __reduce__(self) -> Any:
        return shipped(Registered), (self.repair, self.class_name)


def _reducers_of(cls: type) -> Any:
    """The reducers behind the entry for `cls` in `copyreg`, by the `id` of an instance."""
    earlier: Any = copyreg.dispatch_table.get(cls)
    if hasattr(earlier, "closure_probe_reducers"):
        return earlier.closure_probe_reducers
    known: dict[Any, Any] = {}

    def reduce(obj: Any) -> Any:
        own = known.get(id(obj)) or known.get("all")
        plainly = earlier or (lambda obj: obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL))
        return (own and own(obj)) or plainly(obj)

    vars(reduce)["closure_probe_reducers"] = known
    copyreg.pickle(cls, reduce)
    return known


# The reducers, each with its maker. Those for torch are in `compat/torch_reducers.py`.


@shipped
def reduce_lock(lock: Any) -> Any:
    """The copy is free, even if a worker pickles the lock while it is held."""
    return new_lock, (type(lock) is not type(threading.Lock()),)


@shipped
def new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


@shipped
def reduce_event(event: Any) -> Any:
    # The threads that wait for it stay behind, with the condition that they wait on.
    state = {k: v for k, v in vars(event).items() if type(v) is not threading.Condition}
    return new_event, (type(event),), state


@shipped
def new_event(cls: Any) -> Any:
    threading.Event.__init__(event := cls.__new__(cls))
    return event


@shipped
def reduce_module(module: Any) -> Any:
    name = module.__name__
    if sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    return (pkgutil.resolve_name, (name,)) if pkgutil.resolve_name(name) is module else None


@shipped
def reduce_operator(operator: Any) -> Any:
    return pkgutil.resolve_name, (f"torch:ops.{operator}",)


def streams() -> dict[str, Any]:
    found = {name: stream for name in STREAMS if (stream := getattr(sys, name)) is not None}
    return found | {f"{n}.buffer": s.buffer for n, s in found.items() if hasattr(s, "buffer")}


@shipped
def reduce_stream(stream: Any) -> Any:
    name = next((name for name, known in streams().items() if known is stream), None)
    return name and (pkgutil.resolve_name, (f"sys:{name}",))


@shipped
def reduce_cached(cached: Any) -> Any:
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return new_cached, (cached.__wrapped__, cached.cache_parameters()), state


@shipped
def new_cached(function: Any, parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


@shipped
def reduce_weak(ref: Any) -> Any:
    # A worker cannot tell whether the target travels too, so the next process keeps it alive.
    return new_weak, (ref(), True)


@shipped
def new_weak(target: Any, is_kept: bool) -> Any:
    if is_kept:
        _weak_targets.append(target)
    return weakref.ref(set() if target is None else target)  # that set dies at once


@shipped
def reduce_exception(error: Any) -> Any:
    cls, slots = type(error), slots_of(error)
    for name, value in list(slots.items()):
        is_pythons = getattr(getattr(cls, name), "__objclass__", cls).__module__ == "builtins"
        if is_pythons and (value is None or name in _UNSET_IN_EXCEPTIONS):
            del slots[name]
    return new_exception, (cls, error.args), slots | vars(error)


@shipped
def new_exception(cls: Any, args: Any) -> Any:
    error = cls.__new__(cls, *args)
    error.args = args
    return error


@shipped
def reduce_wrapper(wrapper: Any, reduction: Any = None) -> Any:
    reduction = (*(reduction or wrapper.__reduce_ex__(5)), None, None)
    _, args, state, items, pairs = reduction[:5]
    if not hasattr(type(wrapper), "__getstate__"):  # Python 3.10 took the wrapped object's state
        state = getattr(wrapper, "__dict__", None), slots_of(wrapper)
    if not state or not type(wrapper).__dictoffset__:
        return None
    in_dict, in_slots = state if type(state) is tuple else (state, {})
    return new_wrapper, args, (in_dict, in_slots, list(items or ()), list(pairs or ()))


def slots_of(obj: Any) -> dict[str, Any]:
    found = {}
    for base in type(obj).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(obj)
    return found


@shipped
def new_wrapper(cls: Any, *args: Any) -> Any:
    # Pickle looks for `__setstate__`, and must find one before `__getattr__` is asked.
    attributes = object.__getattribute__(wrapper := cls.__new__(cls, *args), "__dict__")

    def set_state(state: Any) -> None:
        del attributes["__setstate__"]
        in_dict, in_slots, items, pairs = state
        if items:
            wrapper.extend(items)
        for key, value in pairs:
            wrapper[key] = value
        attributes.update(in_dict or {})
        for name, value in in_slots.items():
            object.__setattr__(wrapper, name, value)

    attributes["__setstate__"] = set_state
    return wrapper


@shipped
def reduce_bar(bar: Any) -> Any:
    state, cls = vars(bar).copy(), type(bar)
    if "container" in state:  # a notebook's
        cls = sys.modules["tqdm.std"].tqdm
        state = {k: v for k, v in state.items() if k not in _WIDGETS}
        state.update(gui=False, ncols=None)
    state["last_print_t"] = state["start_t"] - 0.001  # not drawn yet, so unused it stays silent
    if state["dynamic_miniters"]:
        state["miniters"] = 0  # and its first update is drawn
    return new_bar, (cls,), {k: v for k, v in state.items() if k not in ("fp", "sp")}


@shipped
def new_bar(cls: Any) -> Any:
    bar = cls.__new__(cls)
    bar.fp, bar.sp = sys.stderr, sys.modules["tqdm.std"].tqdm.status_printer(sys.stderr)
    return bar
