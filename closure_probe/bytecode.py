"""What a piece of code names, read from its bytecode. No other module knows Python's opcodes."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import types
from collections.abc import Iterator

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ATTRIBUTE_OPS = (*_ATTRIBUTE_LOADS, *_ATTRIBUTE_STORES)
_TRANSPARENT_OPS = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")

READS_VARIABLES = frozenset({"locals", "globals", "vars", "eval", "exec"})
"""Code that uses one of these names may read variables that it does not spell."""
_REFLECTION = READS_VARIABLES | {"breakpoint", "__self__", "__closure__", "__globals__"}
_REFLECTION |= {"_getframe", "currentframe", "f_locals", "f_globals", "query"}


class Escapes(Exception):
    """An object is used in a way that could read any of its attributes. The text says which."""


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _TRANSPARENT_OPS]


def _operands(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """The names that those operations take in `code` and in the functions inside it, each once."""
    steps = (step for part in nested_code(code) for step in _steps(part))
    found = (step.argval for step in steps if step.opname in operations)
    return tuple(dict.fromkeys(name for name in found if type(name) is str))


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    return _operands(code, "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


def attributes_spelled(code: types.CodeType) -> tuple[str, ...]:
    """The attributes that it reads of anything, and its texts, since those may go to `getattr`."""
    return _operands(code, *_ATTRIBUTE_LOADS, "LOAD_CONST")


def attributes_assigned(code: types.CodeType) -> tuple[str, ...]:
    return _operands(code, *_ATTRIBUTE_STORES)


def modules_imported(code: types.CodeType, package: str | None) -> Iterator[str]:
    """All that the `import` statements in `code` may load, whether or not they have run."""
    for part in nested_code(code):
        if dis.opmap["IMPORT_NAME"] not in part.co_code[::2]:
            continue
        steps = _steps(part)
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    module = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    yield module
                    yield from (f"{module}.{name}" for name in names.argval or ())


def is_stepping_a_loop(frame: types.FrameType) -> bool:
    """Whether a frame is asking the iterator of its `for` for an item."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]


def line_starts(code: types.CodeType) -> list[int]:
    """The lines of a function's body that have instructions."""
    return [line for _, line in dis.findlinestarts(code) if line][1:]  # the first is the `def`


@functools.lru_cache(maxsize=256)
def calls_locals(code: types.CodeType) -> bool:
    steps = _steps(code) if "locals" in code.co_names else ()
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "locals" for step in steps)


@functools.lru_cache(maxsize=1024)
def loaded_from(code: types.CodeType, first: int, last: int) -> frozenset[str]:
    """What `code` can load from those lines on, in a loop around them, or in an inner function."""
    steps = _steps(code)
    here = [start for start, _, at in code.co_lines() if at and first <= at <= last] or [0]
    loops = [
        step.argval
        for step in steps
        if step.opcode in dis.hasjrel + dis.hasjabs
        if step.argval <= max(here) and min(here) <= step.offset
    ]
    # A loop holds what it goes through, so its whole first line counts. A range holds nothing.
    spans = [span for span in code.co_lines() if span[2]]
    heads = {at for offset in loops for start, end, at in spans if start <= offset < end}
    ranges = [step.offset for step in steps if step.argval == "range"]
    heads -= {at for offset in ranges for start, end, at in spans if start <= offset < end}
    start = min([*here, *loops, *(start for start, _, at in spans if at in heads)])
    loads = (s.argval for s in steps if s.offset >= start and "LOAD" in s.opname)
    names = (name for loaded in loads for name in (loaded if type(loaded) is tuple else [loaded]))
    inner = (name for part in list(nested_code(code))[1:] for name in global_names(part))
    texts = (name for name in names if type(name) is str)
    return frozenset({*texts, *inner, *code.co_cellvars, *code.co_freevars})


def attributes_read(code: types.CodeType, variable: str) -> set[str]:
    """The names that follow `variable.` in `code` and in the functions inside it.

    The answer is complete or there is none: any other use of the variable could read anything.

    Raises:
        Escapes: The code does more with the variable than `variable.name`.
    """
    names: set[str] = set()
    for part in nested_code(code):
        if used := _REFLECTION.intersection(part.co_names):
            raise Escapes(f"{code.co_name} uses {min(used)}")
        steps = _steps(part)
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
