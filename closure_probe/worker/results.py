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
from typing import Any

from closure_probe.shipping import shipped

_MOST_TRIED = 1000
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs_ex__", "__getnewargs__")


class Checker:
    """Calls one function of the user's, and looks at each result."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tried: set[tuple[Any, type]] = set()

    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if inspect.isgenerator(result):
            return (self._looked_at(item) for item in result)
        return self._looked_at(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return shipped(Checker), (self._name,)

    def _looked_at(self, result: Any) -> Any:
        row = result[0] if type(result) is list and result else result  # as `flat_map` returns
        is_frame = type(row).__name__ == "DataFrame" and type(row).__module__.startswith("pandas")
        if type(row) is dict or is_frame:
            for key, value in row.items():
                first = _first_in(value)
                if (key, type(first)) not in self._tried and len(self._tried) < _MOST_TRIED:
                    self._tried.add((key, type(first)))
                    _try_out(first, f"result[{key!r}] of {self._name}")
        return result


# The methods of the class that Ray gets in place of a callable class.


@shipped
def construct(cls: type, self: Any, /, *args: Any, **kwargs: Any) -> None:
    self.real = cls(*args, **kwargs)


@shipped
def call(checker: Checker, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checker(self.real, *args, **kwargs)


@shipped
def get_attribute(self: Any, name: str) -> Any:
    return getattr(object.__getattribute__(self, "real"), name)


def _first_in(value: Any) -> Any:
    if type(value).__name__ in ("ndarray", "Series") and hasattr(value, "ndim"):
        return next(iter(value), None) if value.dtype.kind == "O" and value.ndim else None
    return value[0] if type(value) is list and value else value


def _try_out(value: Any, place: str) -> None:
    """Pickle `value`. If that fails, have the class that failed name `place` in later errors."""
    pickler, met = sys.modules["ray.cloudpickle"].Pickler, [value]

    class NotingPickler(pickler):  # type: ignore[valid-type,misc]
        def reducer_override(self, obj: Any) -> Any:
            met[0] = obj
            is_data = str(type(obj).__module__).startswith(("ray", "torch", "numpy"))
            if is_data or _has_own_code(type(obj), pickler.dispatch_table):
                return tuple, ()
            return super().reducer_override(obj)

    def reduce(obj: Any) -> Any:
        try:
            return obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except TypeError as error:
            raise TypeError(
                f"{error}. closure_probe saw a {type(obj).__name__} in {place}. Return plain data "
                "in that column, such as what it is made from."
            ) from None

    try:
        NotingPickler(types.SimpleNamespace(write=id), pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        cls = type(met[0])
        if cls not in pickler.dispatch_table and not issubclass(cls, (type, types.FunctionType)):
            copyreg.pickle(cls, reduce)


def _has_own_code(cls: type, table: Any) -> bool:
    """Whether pickling would run code that must run only as often as Ray runs it."""
    codes = [table.get(cls), *(vars(base).get(hook) for base in cls.__mro__ for hook in _HOOKS)]
    modules = (str(code.__module__) for code in codes if type(code) is types.FunctionType)
    return any("cloudpickle" not in m and m not in sys.stdlib_module_names for m in modules)
