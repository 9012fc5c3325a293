"""Which of the running frames' variables no code will read again, found in the bytecode."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator, Mapping

from closure_probe.bytecode import READS_VARIABLES, global_names, loaded_from
from closure_probe.capture.objects.variables import namespace_of
from closure_probe.capture.objects.wrappers import is_class, layers
from closure_probe.step.recording.places import statement_at


def unread_names(lines: Mapping[types.FrameType, int]) -> set[str]:
    """The names that are read again in none of the frames that have them, given each one's line."""
    unread, read = set[str](), set[str]()
    for frame, line in lines.items():
        code = frame.f_code
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        later = loaded_from(code, statement_at(code.co_filename, line), line)
        if not code.co_flags & inspect.CO_OPTIMIZED:  # a script's or a cell's own code
            own = set(code.co_names)
            later = later.union(*map(global_names, _functions_in(frame.f_globals)))
        is_opaque = not READS_VARIABLES.isdisjoint(code.co_names)
        unread |= own
        read |= own if is_opaque else later
    return unread - read


def _functions_in(namespace: dict[str, object]) -> Iterator[types.CodeType]:
    """The code that has those globals. In a notebook, earlier cells have defined it."""
    for value in list(namespace.values()):
        for member in namespace_of(value).values() if is_class(value) else [value]:
            function = layers(member)[-1] if type(member) is types.FunctionType else None
            if type(function) is types.FunctionType and function.__globals__ is namespace:
                yield function.__code__
