# How to pickle what pickle cannot. See `rebuilder.py` for the form of these functions.
import contextlib
import functools
import importlib
import pkgutil
import sys
import threading
import types
import weakref
from typing import Any

STREAMS = ("stdout", "stderr", "stdin", "__stdout__", "__stderr__", "__stdin__")
_WIDGETS = ("container", "disp", "displayed")
_weak_targets: list[object] = []


def reduce_lock(lock: Any) -> Any:
    return "new_lock", (type(lock) is not type(threading.Lock()),)


def new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def reduce_event(event: Any) -> Any:
    # The threads that wait for it stay behind, with the condition that they wait on.
    state = {k: v for k, v in vars(event).items() if type(v) is not threading.Condition}
    return "new_event", (type(event),), state


def new_event(cls: Any) -> Any:
    threading.Event.__init__(event := cls.__new__(cls))
    return event


def reduce_module(module: Any) -> Any:
    name = module.__name__
    if sys.modules.get(name) is module:
        return importlib.import_module, (name,)
    return (pkgutil.resolve_name, (name,)) if pkgutil.resolve_name(name) is module else None


def reduce_operator(operator: Any) -> Any:
    return pkgutil.resolve_name, (f"torch:ops.{operator}",)


def streams() -> dict[str, Any]:
    found = {name: stream for name in STREAMS if (stream := getattr(sys, name)) is not None}
    return found | {f"{n}.buffer": s.buffer for n, s in found.items() if hasattr(s, "buffer")}


def reduce_stream(stream: Any) -> Any:
    name = next((name for name, known in streams().items() if known is stream), None)
    return name and (pkgutil.resolve_name, (f"sys:{name}",))


def reduce_cached(cached: Any) -> Any:
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return "new_cached", (cached.__wrapped__, cached.cache_parameters()), state


def new_cached(function: Any, parameters: Any) -> Any:
    return functools.lru_cache(**parameters)(function)


def reduce_weak(ref: Any) -> Any:
    # A worker cannot tell whether the target travels too, so the next process keeps it alive.
    return "new_weak", (ref(), True)


def new_weak(target: Any, is_kept: bool) -> Any:
    if is_kept:
        _weak_targets.append(target)
    return weakref.ref(set() if target is None else target)  # that set dies at once


def reduce_exception(error: Any) -> Any:
    return "new_exception", (type(error), error.args), vars(error).copy()


def new_exception(cls: Any, args: Any) -> Any:
    return cls.__new__(cls, *args)


def reduce_wrapper(wrapper: Any, reduction: Any = None) -> Any:
    _, args, state, *items = reduction or wrapper.__reduce_ex__(5)
    if not hasattr(type(wrapper), "__getstate__"):  # Python 3.10 took the wrapped object's state
        state = getattr(wrapper, "__dict__", None), slots_of(wrapper)
    can_wait = state and type(wrapper).__dictoffset__ and not any(items)
    return ("new_wrapper", args, state) if can_wait else None


def slots_of(obj: Any) -> dict[str, Any]:
    found = {}
    for base in type(obj).__mro__:
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(obj)
    return found


def new_wrapper(cls: Any, *args: Any) -> Any:
    # Pickle looks for `__setstate__`, and must find one before `__getattr__` is asked.
    attributes = object.__getattribute__(wrapper := cls.__new__(cls, *args), "__dict__")

    def set_state(state: Any) -> None:
        del attributes["__setstate__"]
        in_dict, in_slots = state if type(state) is tuple else (state, {})
        attributes.update(in_dict or {})
        for name, value in in_slots.items():
            object.__setattr__(wrapper, name, value)

    attributes["__setstate__"] = set_state
    return wrapper


def reduce_bar(bar: Any) -> Any:
    state, cls = vars(bar).copy(), type(bar)
    if "container" in state:  # a notebook's
        cls = sys.modules["tqdm.std"].tqdm
        state = {k: v for k, v in state.items() if k not in _WIDGETS} | {
            "gui": False,
            "ncols": None,
        }
    state["last_print_t"] = state["start_t"] - 0.001  # not drawn yet, so unused it stays silent
    if state["dynamic_miniters"]:
        state["miniters"] = 0  # and its first update is drawn
    return "new_bar", (cls,), {k: v for k, v in state.items() if k not in ("fp", "sp")}


def new_bar(cls: Any) -> Any:
    bar = cls.__new__(cls)
    bar.fp, bar.sp = sys.stderr, sys.modules["tqdm.std"].tqdm.status_printer(sys.stderr)
    return bar
