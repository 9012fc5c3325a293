"""The paths from the user's variables to tensors.

Pickling is too slow to do inside a step. So this search follows the live objects' members, looks
only at the two ends of a long container, and stops after a fixed number of objects. It is quick
enough to repeat, and `census` finds what it has missed.
"""

from __future__ import annotations

import collections
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Reversible, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.bytecode import READS_VARIABLES, global_names, loaded_from
from closure_probe.capture.objects import variables
from closure_probe.capture.objects.authors import Author, is_users_module, of_file
from closure_probe.capture.objects.members import Columns, Item, View, members, rows_of
from closure_probe.capture.objects.variables import Member, namespace_of
from closure_probe.capture.objects.wrappers import is_class, layers
from closure_probe.compat import python_internals, torch_calls
from closure_probe.compat.names import is_a
from closure_probe.paths import Path
from closure_probe.step.recording.places import statement_at

LAST_ITEMS, _FIRST_ITEMS = 64, 16
_MOST_OBJECTS = 10_000
_LIBRARIES = (Author.LIBRARY, Author.ADDED_LIBRARY)
_WITHOUT_TENSORS = frozenset({str, bytes, int, float, bool, type(None), types.BuiltinFunctionType})


def variables_of(frames: Iterable[types.FrameType]) -> list[tuple[str, Any]]:
    """The frames' own variables, and then their globals."""
    frames = list(frames)
    scopes = [*map(python_internals.variables, frames)]
    scopes += map(dict, {id(frame.f_globals): frame.f_globals for frame in frames}.values())
    return [pair for scope in scopes for pair in scope.items() if variables.is_plain_name(pair[0])]


def paths_by_id(
    frames: Sequence[types.FrameType], users: Iterable[types.FrameType]
) -> dict[int, Path]:
    """A path for the value of each variable of `frames`, by its `id`. The user's names win."""
    outside_torch = (f for f in frames if not f.f_code.co_filename.startswith(torch_calls.folder()))
    theirs = (frame for frame in outside_torch if of_file(frame.f_code.co_filename) in _LIBRARIES)
    found = {
        id(value): paths.variable(name, frame.f_code.co_name)
        for frame in theirs
        for name, value in python_internals.variables(frame).items()
    }
    return found | {id(value): paths.variable(name) for name, value in variables_of(users)[::-1]}


def walk(
    roots: Iterable[tuple[str, Any]], is_users_file: Callable[[str], bool]
) -> Iterator[tuple[Any, Path]]:
    """Each object that `roots` lead to, by its shortest path. None of the user's code runs."""
    view = _LeakView(is_users_file)
    found: list[tuple[Any, Path]] = []
    seen: set[int] = set()

    def add(held: Iterable[Member], holder: Path) -> None:
        for path, value, _, _ in held:
            if type(value) not in _WITHOUT_TENSORS and id(value) not in seen:
                seen.add(id(value))
                found.append((value, holder / path))

    add((Member(paths.variable(name), value) for name, value in roots), Path())
    for obj, path in found:
        yield obj, path
        if len(found) < _MOST_OBJECTS:
            add(_unpickled_members(obj), path)
            add(members(obj, view), path)


def addresses_from(
    roots: Iterable[tuple[str, Any]], is_users_file: Callable[[str], bool]
) -> set[int]:
    """The addresses of the tensors that `roots` lead to."""
    found = (obj for obj, _ in walk(roots, is_users_file))
    return set(map(torch_calls.address_of, filter(torch_calls.has_storage, found)))


def common_holder(held: Sequence[Path]) -> Path | None:
    """The longest path that is a prefix of more than half of `held`, if there is one."""
    counts = collections.Counter(path.up_to(n) for path in held for n in range(len(path.steps) + 1))
    common = (path for path, count in counts.items() if count * 2 > len(held))
    return max(common, key=lambda path: len(path.steps), default=None)


class _LeakView(View):
    def __init__(self, is_users_file: Callable[[str], bool]) -> None:
        self._is_users_file = is_users_file

    def pick(self, container: object, columns: Columns) -> Iterable[Item]:
        """Pick both ends of a long container, where a leak adds its items. Of a set, pick any."""
        length = len(columns[0])
        if length <= _FIRST_ITEMS + LAST_ITEMS:
            return rows_of(columns)
        if not isinstance(columns[0], Reversible):
            return zip(
                range(LAST_ITEMS), list(itertools.islice(columns[0], LAST_ITEMS)), strict=False
            )
        first = zip(range(_FIRST_ITEMS), *columns, strict=False)
        backwards = (reversed(column) for column in columns)  # type: ignore[call-overload]
        last = zip(range(length - 1, length - 1 - LAST_ITEMS, -1), *backwards, strict=False)
        return [*first, *reversed(list(last))]

    def sees_into(self, code: Any) -> bool:
        if type(code) is types.FunctionType:
            return self._is_users_file(code.__code__.co_filename)
        names = variables.namespace_of(code)
        return is_users_module(
            names.get("__module__", "builtins") if is_class(code) else names.get("__name__")
        )


def _unpickled_members(obj: Any) -> Iterator[Member]:
    """The members that keep tensors alive and that `members` omits, since pickle drops them."""
    if torch_calls.has_storage(obj):
        yield Member(paths.attribute("grad"), torch_calls.gradient_of(obj))
    elif is_a(obj, "numpy.ndarray"):  # the array stands for the tensor that it is a view of
        yield Member(Path(), sys.modules["numpy"].ndarray.base.__get__(obj))


# Which of the running frames' variables no code will read again, found in the bytecode.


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
