"""The paths from the user's variables to tensors.

`capture` names what a pickle holds, and pickling is too slow to do inside a step. This walk spells
paths in the same way, but follows plain references, samples long containers, and is bounded.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects import variables
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.describers.torch_objects import module_suffix
from closure_probe.capture.objects.members import attributes
from closure_probe.compat import python_frames, torch_calls, torch_tensors
from closure_probe.compat.classes import is_a
from closure_probe.step.analysis.allocations import Lineage

Member = tuple[Any, paths.Step, Any]

SAMPLE = 64
_MOST_OBJECTS = 10_000
_ATOMS = frozenset({str, bytes, int, float, bool, type(None), types.BuiltinFunctionType})


def variables_of(frames: Iterable[types.FrameType]) -> list[tuple[str, Any]]:
    """The frames' own variables, and then their globals."""
    frames = list(frames)
    scopes = [*map(python_frames.variables, frames)]
    scopes += map(dict, {id(frame.f_globals): frame.f_globals for frame in frames}.values())
    return [pair for scope in scopes for pair in scope.items() if _is_typable(pair[0])]


def walk(
    roots: Iterable[tuple[str, Any]], is_users: Callable[[str], bool]
) -> Iterator[tuple[Any, Lineage]]:
    """Each object that `roots` lead to, by its shortest path. None of the user's code runs."""
    found: list[tuple[Any, Lineage]] = []
    seen: set[int] = set()

    def add(members: Iterable[Member], lineage: Lineage) -> None:
        for value, step, key in members:
            if type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                path = step(lineage[-1] if lineage else "", key)
                found.append((value, (path,) if step is paths.variable else (*lineage, path)))

    add(((value, paths.variable, name) for name, value in roots), ())
    for obj, lineage in found:
        yield obj, lineage
        if len(found) < _MOST_OBJECTS:
            add(_members(obj, is_users), lineage)


def common_holder(lineages: Sequence[Lineage]) -> str:
    """The longest path that leads to more than half of `lineages`, or nothing."""
    counts = collections.Counter(
        lineage[:end] for lineage in lineages for end in range(1, len(lineage) + 1)
    )
    common = (lineage for lineage, count in counts.items() if count * 2 > len(lineages))
    return max(common, key=len, default=("",))[-1]


def _is_typable(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not name.startswith("__")


def _members(obj: Any, is_users: Callable[[str], bool]) -> Iterator[Member]:
    cls, torch = type(obj), sys.modules["torch"]
    if issubclass(cls, torch.Tensor):
        if torch_calls.has_storage(obj):
            yield torch_calls.gradient_of(obj), paths.attribute, "grad"
    elif issubclass(cls, torch.nn.Module) and torch_tensors.is_initialised(obj):
        registered, others = torch_tensors.module_contents(obj)
        yield from ((v, paths.suffix, module_suffix(obj, k)) for k, v in registered.items())
        yield from _attributes(others)
    elif cls is types.FunctionType:
        if is_users(obj.__code__.co_filename):
            for name, value, _ in variables.bindings(obj):
                yield value, paths.variable, f"{obj.__name__}:{name}"
    elif cls is types.MethodType:
        yield from _attributes({"__self__": obj.__self__, "__func__": obj.__func__})
    elif issubclass(cls, type | types.ModuleType):
        if is_users_module(
            _namespace(obj).get("__module__" if issubclass(cls, type) else "__name__")
        ):
            yield from _attributes({k: v for k, v in _namespace(obj).items() if _is_typable(k)})
    elif is_a(obj, "numpy.ndarray"):
        yield sys.modules["numpy"].ndarray.base.__get__(obj), paths.suffix, ""
    else:
        yield from _items(obj)
        if cls is functools.partial:
            yield from _attributes({"func": obj.func, "args": obj.args, "keywords": obj.keywords})
        elif cls not in (dict, list, tuple):
            yield from _attributes(attributes(obj))


def _attributes(by_name: dict[Any, Any]) -> Iterator[Member]:
    return ((v, paths.attribute, name) for name, v in by_name.items() if type(name) is str)


def _namespace(holder: Any) -> dict[str, Any]:
    """That of a class or a module. A lazy module imports things if it is asked in the usual way."""
    base: Any = type if issubclass(type(holder), type) else object
    return dict(base.__getattribute__(holder, "__dict__"))


def _items(obj: Any) -> Iterator[Member]:
    """A container's last items, which are the ones that a leak has added."""
    cls = type(obj)
    if issubclass(cls, dict):
        last = list(itertools.islice(reversed(dict.items(obj)), SAMPLE))
        for position, (key, value) in enumerate(reversed(last), dict.__len__(obj) - len(last)):
            is_literal = paths.is_literal(key)
            yield (value, paths.item, key) if is_literal else (value, paths.nth_value, position)
    elif issubclass(cls, list | tuple):
        base: Any = list if issubclass(cls, list) else tuple
        first = max(base.__len__(obj) - SAMPLE, 0)
        for position, value in enumerate(base.__getitem__(obj, slice(first, None)), first):
            yield value, paths.item, position
    elif issubclass(cls, collections.deque | set):
        base, step = (set, paths.nth) if issubclass(cls, set) else (collections.deque, paths.item)
        for position, value in enumerate(list(itertools.islice(base.__iter__(obj), SAMPLE))):
            yield value, step, position
