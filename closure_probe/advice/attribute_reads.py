"""Which attributes of an object its code can read, found in the bytecode.

The answer is complete or there is none: any use of the object other than `obj.name` could read
anything, and so ends the search.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from closure_probe.capture.objects.variables import nested_code
from closure_probe.capture.objects.wrappers import parameter_names

_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
_TRANSPARENT_OPS = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")
_REFLECTION = frozenset(
    {"locals", "globals", "vars", "eval", "exec", "breakpoint", "__self__", "__closure__"}
    | {"__globals__", "_getframe", "currentframe", "f_locals", "f_globals", "query"}
)
HOOKS = frozenset(
    {"__getattr__", "__getattribute__", "__setattr__", "__delattr__", "__del__"}
    | {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}
    | {"__getnewargs__", "__getnewargs_ex__"}
)


class Escapes(Exception):
    """The object is used in a way that could read any of its attributes. The text says which."""


def reads_through(code: types.CodeType, variable: str) -> set[str]:
    """The names that follow `variable.` in `code` and in the functions inside it."""
    names: set[str] = set()
    for part in nested_code(code):
        if used := _REFLECTION.intersection(part.co_names):
            raise Escapes(f"{code.co_name} uses {min(used)}")
        steps = [s for s in dis.get_instructions(part) if s.opname not in _TRANSPARENT_OPS]
        for position, step in enumerate(steps):
            after = steps[position + 1 : position + 4]
            if _loads(step, variable, part):
                names.add(_attribute_read(after, code))
            elif step.opname == "LOAD_GLOBAL" and step.argval == "super":
                names.add(_attribute_read(_past_super_call(after), code))
    return names


def _loads(step: dis.Instruction, variable: str, code: types.CodeType) -> bool:
    if "LOAD" not in step.opname or step.opname in (*_ATTRIBUTE_OPS, "LOAD_CONST", "LOAD_CLOSURE"):
        return False
    if type(step.argval) is tuple:  # from 3.13, one instruction can name two variables
        if step.argval[0] == variable and step.opname.startswith("LOAD"):
            raise Escapes(f"{code.co_name} passes it on")
        return bool(step.argval[1] == variable)
    if step.opname.startswith("LOAD_FAST") and variable in code.co_cellvars + code.co_freevars:
        return False  # from 3.13, this is how a cell is handed to an inner function
    return bool(step.argval == variable)


def _past_super_call(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    """The instructions after a `super()`.

    It uses `self` without naming it: in a call, or from Python 3.12 in two loads.
    """
    if steps and steps[0].opname in ("CALL", "CALL_FUNCTION"):
        return steps[1:]
    return [step for step in steps[2:] if step.opname == "LOAD_SUPER_ATTR"]


def _attribute_read(steps: list[dis.Instruction], code: types.CodeType) -> str:
    if steps and (steps[0].opname == "DUP_TOP" or (steps[0].opname, steps[0].arg) == ("COPY", 1)):
        steps = steps[1:] if steps[1].opname == "LOAD_ATTR" else []  # `obj.name += 1`
    if not steps or steps[0].opname not in _ATTRIBUTE_OPS or steps[0].argval == "__dict__":
        raise Escapes(f"{code.co_name} passes it on")
    return str(steps[0].argval)


def method_reads(method: Any) -> set[str]:
    """The names that a method reads through its first parameter."""
    parameters = parameter_names(method)
    if not parameters:
        raise Escapes("one of its methods takes it through *args, or is not Python")
    return reads_through(method.__code__, parameters[0])


def with_methods(cls: type, names: Iterable[str]) -> set[str]:
    """`names`, and all attributes that the methods and properties among them read in turn."""
    bases = [base for base in cls.__mro__ if base is not object]
    if hooks := [hook for base in bases for hook in HOOKS.intersection(vars(base))]:
        raise Escapes(f"its class defines {min(hooks)}")
    read: set[str] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in read:
            read.add(name)
            if name != "__class__" and name in vars(object):
                raise Escapes(f"its {name} is used")  # `__reduce__` reads everything
            for base in bases:  # not only the first definition: `super()` reaches the others
                for method in _code_behind(vars(base).get(name)):
                    pending.extend(method_reads(method))
    return read


def _code_behind(member: Any) -> Iterator[Any]:
    cls = type(member)
    if cls is types.FunctionType:
        yield member
    elif cls is property:
        yield from filter(None, (member.fget, member.fset, member.fdel))
    elif cls is functools.cached_property:
        yield member.func
    elif cls not in (staticmethod, classmethod, types.MemberDescriptorType) and any(
        hasattr(cls, hook) for hook in ("__get__", "__set__")
    ):
        raise Escapes(f"a {cls.__name__} stands for one of its attributes")
