"""Which of the running frames' variables no code will read again, found in the bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator, Mapping

from closure_probe.capture.objects.variables import global_names, namespace_of, nested_code
from closure_probe.capture.objects.wrappers import is_class, layers
from closure_probe.step.recording.places import statement_at

_REFLECTION = frozenset({"locals", "globals", "vars", "eval", "exec"})


def unread_names(lines: Mapping[types.FrameType, int]) -> set[str]:
    """The names that are read again in none of the frames that have them, given each one's line."""
    unread, read = set[str](), set[str]()
    for frame, line in lines.items():
        code = frame.f_code
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        later = _loaded_from(code, line)
        if not code.co_flags & inspect.CO_OPTIMIZED:  # a script's or a cell's own code
            own = set(code.co_names)
            later = later.union(*map(global_names, _functions_in(frame.f_globals)))
        is_opaque = not _REFLECTION.isdisjoint(code.co_names)
        unread |= own
        read |= own if is_opaque else later
    return unread - read


@functools.lru_cache(maxsize=1024)
def _loaded_from(code: types.CodeType, line: int) -> frozenset[str]:
    """What `code` can load from that line on, in a loop around it, or in an inner function."""
    steps, first = list(dis.get_instructions(code)), statement_at(code.co_filename, line)
    here = [start for start, _, at in code.co_lines() if at and first <= at <= line] or [0]
    loops = (
        step.argval
        for step in steps
        if step.opcode in dis.hasjrel + dis.hasjabs
        if step.argval <= max(here) and min(here) <= step.offset
    )
    # A loop holds what it goes through, so its whole first line counts.
    spans = [span for span in code.co_lines() if span[2]]
    heads = {at for offset in loops for start, end, at in spans if start <= offset < end}
    start = min([*here, *(start for start, _, at in spans if at in heads)])
    loads = (s.argval for s in steps if s.offset >= start and "LOAD" in s.opname)
    names = (name for loaded in loads for name in (loaded if type(loaded) is tuple else [loaded]))
    inner = (name for part in list(nested_code(code))[1:] for name in global_names(part))
    texts = (name for name in names if type(name) is str)
    return frozenset({*texts, *inner, *code.co_cellvars, *code.co_freevars})


def _functions_in(namespace: dict[str, object]) -> Iterator[types.CodeType]:
    """The code that has those globals. In a notebook, earlier cells have defined it."""
    for value in list(namespace.values()):
        for member in namespace_of(value).values() if is_class(value) else [value]:
            function = layers(member)[-1] if type(member) is types.FunctionType else None
            if type(function) is types.FunctionType and function.__globals__ is namespace:
                yield function.__code__
