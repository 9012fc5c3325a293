"""Load a `ctypes` library again, and give its functions the prototypes that they had.

This code travels to workers. A type that it does not know is left to pickle.
"""

import ctypes
import operator
import os
import sys
from typing import Any

from closure_probe.shipping import Deferred, shipped

FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]
"""The base class of all foreign functions, which has no public name."""
_USES_ERRNO = 8
_DESCRIPTORS = ("CField", "getset_descriptor")


@shipped
def reduce_library(library: Any) -> Any:
    state = vars(library).copy()
    name, function_class = state.pop("_name"), state.pop("_FuncPtr")
    del state["_handle"]
    name = os.path.abspath(name) if name and os.sep in os.fspath(name) else name
    uses_errno = bool(function_class._flags_ & _USES_ERRNO)
    return new_library, (type(library), name, uses_errno), state


@shipped
def new_library(cls: Any, name: str | None, uses_errno: bool) -> Any:
    ctypes.CDLL.__init__(library := cls.__new__(cls), name, use_errno=uses_errno)
    return library


def library_of(function: Any) -> Any:
    """The library that a foreign function was looked up in. None for a callback."""
    kept = (function._objects or {}).values()
    return next((each for each in kept if isinstance(each, ctypes.CDLL)), None)


@shipped
def reduce_function(function: Any) -> Any:
    prototype = {"restype": _remade(function.restype)}
    if function.argtypes is not None:
        prototype["argtypes"] = [*map(_remade, function.argtypes)]
    if function.errcheck:
        prototype["errcheck"] = function.errcheck
    return new_function, (library_of(function), function.__name__, prototype)


@shipped
def new_function(library: Any, name: str, prototype: dict[str, Any]) -> Any:
    function = library[name]
    for part, value in prototype.items():
        setattr(function, part, value)
    return function


def reduce_structure(cls: Any) -> Any:
    """For a `Structure` or `Union`. Its fields come last, since they may point to it."""
    members = {k: v for k, v in vars(cls).items() if type(v).__name__ not in _DESCRIPTORS}
    if fields := members.pop("_fields_", None):
        members["_fields_"] = [(name, _remade(ctype), *bits) for name, ctype, *bits in fields]
    return new_structure, (cls.__name__, cls.__bases__), members, None, None, fill_structure


@shipped
def new_structure(name: str, bases: Any) -> Any:
    return type(bases[0])(name, bases, {})


@shipped
def fill_structure(cls: Any, members: dict[str, Any]) -> None:
    for name, member in members.items():
        setattr(cls, name, member)


def _remade(ctype: Any) -> Any:
    """What loads as a type that ctypes or NumPy made at run time, and that has no name."""
    own = vars(ctype) if isinstance(ctype, type) else {}
    if "_dtype_" in own:
        ndpointer = sys.modules["numpy"].ctypeslib.ndpointer
        return Deferred(ndpointer, own["_dtype_"], own["_ndim_"], own["_shape_"], own["_flags_"])
    if "_argtypes_" in own:
        return Deferred(ctypes.CFUNCTYPE, *map(_remade, (own["_restype_"], *own["_argtypes_"])))
    if "_length_" in own:
        return Deferred(operator.mul, _remade(own["_type_"]), own["_length_"])
    if isinstance(own.get("_type_"), type):
        return Deferred(ctypes.POINTER, _remade(own["_type_"]))
    return ctype
