"""Whether code is seen to use an object, judged by the names that it spells.

`attribute_reads` proves that an attribute is unread, and often cannot. This only looks for a sign
of use, so that we do not advise leaving behind what a worker will need.
"""

from __future__ import annotations

import collections
import dis
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from closure_probe.advice.attribute_reads import HOOKS
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_librarys
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.references import Member
from closure_probe.capture.objects.variables import bindings, nested_code
from closure_probe.capture.objects.wrappers import is_class, layers

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_CONST")  # a text may go to getattr
_NOT_RUN = HOOKS | {"__init__", "__new__", "__init_subclass__", "__repr__", "__dir__"}


class Uses:
    def __init__(self, capture: Capture) -> None:
        code = layers(capture.root.value)[-1]
        classes = {type(entry.value) for entry in capture.entries}
        own = [cls for cls in classes if is_users_module(cls.__module__)]
        self._methods: dict[str, list[Any]] = collections.defaultdict(list)
        for base in {base for cls in own for base in cls.__mro__}:
            for name, member in vars(base).items():
                self._methods[name] += _functions_behind(member)

        starts = [code, *(member.value for _, member in capture.variables if _is_variable(member))]
        if is_class(code):
            starts += (member for base in code.__mro__ for member in vars(base).values())
        starts = [f for start in starts for f in _functions_behind(start) if _is_users(f)]
        # Without code of the user's to start from, any method may be the one that is called.
        has_entry = is_class(code) or any(map(_is_users, _functions_behind(code)))
        for cls in own:
            names = _called_by_others(cls) if has_entry else dir(cls)
            starts += (f for name in names if name not in _NOT_RUN for f in self._methods[name])
        self._names = self._spelled_from(starts)

    def has(self, entry: Entry) -> bool:
        """Whether there is a path to `entry` of which the code may take every step."""
        pending = [entry]
        for current in pending:
            if current.parent is None:
                return True
            for holder, member in ((current.parent, current.member), *current.aliases):
                if holder not in pending and self._may_take(holder, member):
                    pending.append(holder)
        return False

    def _may_take(self, holder: Entry, member: Member) -> bool:
        """A library's object is taken to use all of its parts, and a container all of its items."""
        if member.path.root or (is_librarys(holder) and holder.kind != "module"):
            return True
        kind, name = member.path.steps[0]
        return kind != "attribute" or name in self._names

    def _spelled_from(self, functions: Iterable[Any]) -> set[str]:
        names, seen, pending = set[str](), set[Any](), list(functions)
        for function in pending:
            if function in seen:
                continue
            seen.add(function)
            steps = (
                s for part in nested_code(function.__code__) for s in dis.get_instructions(part)
            )
            for name in (s.argval for s in steps if s.opname in _LOADS and type(s.argval) is str):
                if name not in names:
                    names.add(name)
                    pending += self._methods.get(name, ())
            helpers = (f for _, value, _ in bindings(function) for f in _functions_behind(value))
            pending += filter(_is_users, helpers)
        return names


def _called_by_others(cls: type) -> Iterator[str]:
    """The methods that Python or a library calls, such as `__len__` and `training_step`."""
    inherited = {name for b in cls.__mro__ if not is_users_module(b.__module__) for name in vars(b)}
    for base in (base for base in cls.__mro__ if is_users_module(base.__module__)):
        yield from (name for name in vars(base) if name.endswith("__") or name in inherited)


def _functions_behind(member: Any) -> list[Any]:
    if type(member) is property:
        found = [member.fget]
    elif type(member) in (staticmethod, classmethod):
        found = layers(member.__func__)
    else:
        found = layers(member.func if type(member) is functools.cached_property else member)
    return [candidate for candidate in found if type(candidate) is types.FunctionType]


def _is_variable(member: Member) -> bool:
    return member.binding is not None and member.binding.kind not in ("attribute", "class")


def _is_users(function: types.FunctionType) -> bool:
    return is_users_module(function.__globals__.get("__name__"))
