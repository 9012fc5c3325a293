"""Describe the object that a shadow stands for, from the call that would have made it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.describers.description import Description
from closure_probe.capture.pickles.machine import BUFFER, Global, Shadow, is_joblib_array
from closure_probe.compat import pickled_names as known
from closure_probe.display import counted, dimensions
from closure_probe.paths import Path

_NOTABLE_BYTES = 1024
_LEAF_KINDS = {"str": "text", "bytes": "bytes", "bytearray": "bytes", "int": "object"}
_LEAF_KINDS[BUFFER] = "bytes"
_FREE_NAMES = -2  # a code object is made from (..., co_freevars, co_cellvars)

Members = dict[Path, object]


def describe(shadow: Shadow) -> Description:
    if shadow.type in _LEAF_KINDS:
        return Description(_LEAF_KINDS[shadow.type], "", {}, type_name=shadow.type)
    module, name = _maker(shadow)
    args = _values(shadow.args)
    if module.startswith("torch") and name.startswith(known.TENSOR_MAKER_PREFIX):
        return _tensor(name, args)
    if module.startswith("numpy") and name in (known.ARRAY_FROM_BUFFER, known.ARRAY_FROM_STATE):
        shape = args[2:3] if name == known.ARRAY_FROM_BUFFER else _values(shadow.state)[1:2]
        return Description("array", _shape(shape), {}, type_name="ndarray")
    if is_joblib_array(shadow):
        return Description(
            "array", _shape([_named(shadow.state).get("shape")]), {}, type_name="ndarray"
        )
    if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
        return Description("bytes", "", {}, type_name="bytes")
    if name == known.FUNCTION_MAKER:
        return Description("function", "", dict(_variables(shadow)), type_name="function")
    if name == "MethodType" or (name == "getattr" and len(args) == 2):
        ordered = args[::-1] if name == "getattr" else args
        members = dict(zip(map(paths.attribute, ("__func__", "__self__")), ordered, strict=False))
        return Description("function", "", members, type_name="method")
    return _object(shadow, shadow.type or name, args)


def _maker(shadow: Shadow) -> Global:
    """The function or class that makes a shadow.

    A class that travels by value is itself a call, whose arguments give its name.
    """
    call = shadow.call
    if type(call) is Shadow:
        return Global("", next((v for v in _values(call.args) if type(v) is str), "object"))
    return call if type(call) is Global else Global("", "object")


def _values(shadow: Any) -> list[Any]:
    return [value for _, value in shadow.items] if type(shadow) is Shadow else []


def _named(shadow: Any) -> dict[str, Any]:
    items = shadow.items if type(shadow) is Shadow else []
    return {key: value for key, value in items if type(key) is str}


def _shape(holder: list[Any]) -> str:
    """The text of the shape that is `holder`'s only item, or "" if that is no tuple of integers."""
    sizes: list[Any] = _values(holder[0]) if holder else [None]
    return dimensions(sizes) if all(type(size) is int for size in sizes) else ""


def _tensor(rebuilder: str, args: list[Any]) -> Description:
    type_name = "Parameter" if "parameter" in rebuilder else "Tensor"
    if type_name == "Parameter" and args and type(args[0]) is Shadow:
        args = _values(args[0].args)
    return Description(
        "tensor", _shape(args[2:3]) if len(args) > 4 else "", {}, type_name=type_name
    )


def _variables(function: Shadow) -> Iterator[tuple[Path, Any]]:
    """The globals, cells and defaults that cloudpickle writes as a function's state."""
    slots = _named(next(reversed(_values(function.state)), None))
    code = next(iter(_values(function.args)), None)
    fields = _values(code.args) if type(code) is Shadow else []
    free_names = _values(fields[_FREE_NAMES]) if len(fields) > 1 else []
    scope = slots["__name__"] if type(slots.get("__name__")) is str else "function"
    variables = _named(slots.get("__globals__"))
    for name, cell in zip(free_names, _values(slots.get("__closure__")), strict=False):
        if type(name) is str and type(cell) is Shadow:
            variables[name] = next(iter(_values(cell.args)), None)
    for name, value in variables.items():
        yield paths.variable(name, scope.strip("<>")), value
    for name in ("__defaults__", "__kwdefaults__"):
        yield paths.attribute(name), slots.get(name)


def _object(shadow: Shadow, type_name: str, args: list[Any]) -> Description:
    members: Members = dict(_items(shadow))
    state, kind = shadow.state, "container" if shadow.type or shadow.count else "object"
    parts = _values(state) if type(state) is Shadow and state.type == "tuple" else [state]
    attributes = {name: value for part in parts for name, value in _named(part).items()}
    if all(name in attributes for name in known.MODULE_REGISTRIES):
        kind = "module"
        for name in known.MODULE_REGISTRIES:
            attributes.update(_named(attributes.pop(name)))
    if type_name == known.CLASS_MAKER:
        kind, type_name = "class", "type"
    for name, value in attributes.items():
        is_index = kind == "module" and name.isdigit()
        members[paths.expression(f"[{name}]") if is_index else _attribute(name)] = value
    arguments = paths.pickled(".__reduce__()") / paths.item(1)
    unnamed = {arguments / paths.item(position): arg for position, arg in enumerate(args)}
    if not attributes:
        unnamed[paths.pickled(".__getstate__()")] = state
    members |= {k: v for k, v in unnamed.items() if type(v) is Shadow and v.total >= _NOTABLE_BYTES}
    summary = counted(shadow.count, "item") if kind == "container" else ""
    return Description(kind, summary, members, type_name=type_name)


def _attribute(name: str) -> Path:
    in_dict = paths.attribute("__dict__") / paths.item(name)
    return paths.attribute(name) if name.isidentifier() else in_dict


def _items(shadow: Shadow) -> Iterator[tuple[Path, Any]]:
    for position, (key, value) in enumerate(shadow.items):
        typed = key is not None and type(key) is not Global and paths.is_literal(key)
        yield paths.item(key) if typed else paths.expression(f"[<key {position}>]"), value
