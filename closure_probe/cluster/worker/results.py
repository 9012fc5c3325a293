"""Name the column of a Ray Data function's result that cannot be pickled.

Ray pickles a result after the function has returned, and only Ray knows whether it needs to. So
nothing is raised here. The first value of each type in each column is tried. If that fails, the
error that Ray meets later gets the column's name added.
"""

from __future__ import annotations

import copyreg
import inspect
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.wrappers import layers, name_of

_MOST_TRIED = 1000


def checked(fn: Any) -> Any:
    """A function or class that does what `fn` does, and looks at each result."""
    is_class, name = isinstance(fn, type), getattr(fn, "__name__", None) or name_of(layers(fn)[-1])
    called = fn.__call__ if is_class else fn
    if inspect.iscoroutinefunction(called) or inspect.isasyncgenfunction(called):
        return fn
    look = _looker(name)

    def call(real: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        return (look(item) for item in result) if inspect.isgenerator(result) else look(result)

    if not is_class:

        def function(*args: Any, **kwargs: Any) -> Any:
            return call(fn, *args, **kwargs)

        function.__name__ = name
        return function

    class Checked:
        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            self.real = fn(*args, **kwargs)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return call(self.real, *args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "real"), name)

    Checked.__name__ = name
    return Checked


def _looker(name: str) -> Callable[[Any], Any]:
    """A function that returns the result that it is given. It needs only Ray in the worker."""
    tried: set[tuple[Any, type]] = set()

    def look(result: Any) -> Any:
        row = result[0] if type(result) is list and result else result  # as `flat_map` returns
        is_frame = type(row).__name__ == "DataFrame" and type(row).__module__.startswith("pandas")
        if type(row) is not dict and not is_frame:
            return result
        for key, value in row.items():
            first = first_in(value)
            if (key, type(first)) not in tried and len(tried) < _MOST_TRIED:
                tried.add((key, type(first)))
                try_out(first, f"result[{key!r}] of {name}")
        return result

    def first_in(value: Any) -> Any:
        if type(value).__name__ in ("ndarray", "Series") and hasattr(value, "ndim"):
            return next(iter(value), None) if value.dtype.kind == "O" and value.ndim else None
        return value[0] if type(value) is list and value else value

    def has_own_code(cls: type) -> bool:
        """Whether pickling would run code that must run only as often as Ray runs it."""
        hooks = (
            "__reduce_ex__",
            "__reduce__",
            "__getstate__",
            "__getnewargs_ex__",
            "__getnewargs__",
        )
        codes = [vars(base).get(hook) for base in cls.__mro__ for hook in hooks]
        codes.append(sys.modules["ray.cloudpickle"].Pickler.dispatch_table.get(cls))
        modules = (str(code.__module__) for code in codes if type(code) is types.FunctionType)
        return any(
            "cloudpickle" not in name and name not in sys.stdlib_module_names for name in modules
        )

    def try_out(value: Any, place: str) -> None:
        cloudpickle, met = sys.modules["ray.cloudpickle"], [value]

        class NotingPickler(cloudpickle.Pickler):  # type: ignore[name-defined,misc]
            def reducer_override(self, obj: Any) -> Any:
                met[0] = obj
                is_data = str(type(obj).__module__).startswith(("ray", "torch", "numpy"))
                return (
                    (tuple, ())
                    if is_data or has_own_code(type(obj))
                    else super().reducer_override(obj)
                )

        try:
            NotingPickler(types.SimpleNamespace(write=id), pickle.HIGHEST_PROTOCOL).dump(value)
        except Exception:
            cls = type(met[0])
            if cls not in NotingPickler.dispatch_table and not issubclass(
                cls, (type, types.FunctionType)
            ):
                copyreg.pickle(cls, lambda obj: reduce(obj, place))

    def reduce(obj: Any, place: str) -> Any:
        try:
            return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except TypeError as error:
            raise TypeError(
                f"{error}. closure_probe saw a {type(obj).__name__} in {place}. Return plain data "
                "in that column, such as what it is made from."
            ) from None

    return look
