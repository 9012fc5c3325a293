"""List an object's members, as a user would reach them.

Measuring, `leave` and the search for a tensor's holder all call `members`, and so agree on every
path. They differ only in their `View`: how much of a long container they want, and whether they
care about the live object or its pickle.
"""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects import pickling, variables
from closure_probe.capture.objects.describers.description import Cells, Description
from closure_probe.capture.objects.variables import Member
from closure_probe.capture.objects.wrappers import is_class, is_code
from closure_probe.compat import torch_tensors
from closure_probe.compat.names import is_a, loaded_class
from closure_probe.paths import Path

ATOMS: frozenset[type] = frozenset({int, float, bool, type(None)})
"""Pickle gives values of these types no identity, so they are never listed as members."""

CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
"""Pickle writes these itself, and asks no reducer."""

Columns = tuple[Collection[Any], ...]
"""A container's items as one column, or a dict's keys and values as two."""

Item = tuple[Any, ...]
"""A position in a container, followed by what each column has there."""

_SCALARS = ATOMS | {str, bytes}
_BASES = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)


class View:
    """Which members a caller wants. This base wants all that the live object has."""

    def pick(self, container: object, columns: Columns) -> Iterable[Item]:
        """The rows of a container to list."""
        return rows_of(columns)

    def sees_into(self, code: Any) -> bool:
        """Whether to list the variables of a function, a class or a module."""
        return True

    def reduction_of(self, obj: object) -> tuple[Any, ...] | None:
        """`obj`'s reduction, to list only what is pickled, or None to list its live attributes."""
        return None

    def is_notable(self, value: object) -> bool:
        """Whether `value` is worth an awkward path, such as `list(tags)[3]`."""
        return True


def members(
    obj: Any, view: View, description: Description | None = None, scope: str | None = None
) -> Iterator[Member]:
    """The items, attributes or variables of `obj`. Listing them runs none of the user's code.

    Args:
        description: What a describer says of `obj`. Its members take the place of the usual ones.
        scope: What to call a function in its variables' paths, if not by its own name.
    """
    cls = type(obj)
    if is_code(obj):
        yield from variables.of_function(obj, view.sees_into, scope)
    elif is_class(obj):
        yield from variables.of_class(obj, view.sees_into)
    elif description and description.members is not None:
        for key, value in description.members.items():
            yield Member(paths.from_describer(key) if isinstance(key, str) else key, value)
    elif cls in CONTAINERS:
        yield from _items(obj, view)
    elif is_a(obj, "torch.nn.Module"):
        registered, others = torch_tensors.module_contents(obj)
        yield from (Member(registered_path(obj, name), value) for name, value in registered.items())
        yield from _by_name(others)
    elif is_a(obj, "torch.Tensor") or is_a(obj, "numpy.ndarray"):
        yield from _by_name(attributes(obj))  # the rest of their pickle is their own data
    elif (reduction := view.reduction_of(obj)) is not None:
        yield from () if pickling.has_own_reducer(cls) else _items(obj, view)
        yield from _handed_over(obj, reduction, view)
    elif issubclass(cls, types.ModuleType):
        yield from _by_name(variables.of_module(obj) if view.sees_into(obj) else {})
    else:
        yield from _items(obj, view)
        yield from _by_name(attributes(obj))
    if description:
        for cells in description.cells:
            yield from _cells(cells, view)


def columns_of(obj: Any) -> Columns:
    """The contents of a container, or no columns for anything else.

    A subclass is read through its built-in base class, so that none of its overrides run.
    """
    cls = type(obj)
    base: Any = next((base for base in _BASES if issubclass(cls, base)), None)
    if base is None:
        return ()
    if issubclass(base, dict):
        return base.keys(obj), base.values(obj)
    return (obj if cls is base else list(base.__iter__(obj)),)


def rows_of(columns: Columns) -> Iterator[Item]:
    """All of a container's rows. They are copied first, since another thread may add more."""
    copies = list(map(list, columns))
    return zip(range(len(copies[0])), *copies, strict=False)


def attributes(obj: object) -> dict[str, Any]:
    """The contents of `__dict__` and `__slots__`, read without running the user's code."""
    found: dict[str, Any] = {}
    for base in type(obj).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(obj)
    with contextlib.suppress(Exception):
        found.update(object.__getattribute__(obj, "__dict__"))
    return found


def registered_path(module: Any, name: str) -> Path:
    """The way from a torch module to the parameter, buffer or submodule that it calls `name`."""

    def is_one_of(*kinds: str) -> bool:
        return issubclass(type(module), tuple(loaded_class(f"torch.nn.{kind}") for kind in kinds))

    if is_one_of("ModuleDict", "ParameterDict"):
        return paths.item(name)
    if name.isdigit() and is_one_of("Sequential", "ModuleList", "ParameterList"):
        return paths.item(int(name))
    if name.isidentifier():
        return paths.attribute(name)
    return paths.expression(f".__getattr__({name!r})")


def _by_name(values: dict[Any, Any]) -> Iterator[Member]:
    for name, value in values.items():
        if type(name) is str and type(value) not in ATOMS:
            yield Member(paths.attribute(name), value)


def _items(obj: Any, view: View) -> Iterator[Member]:
    cls, columns = type(obj), columns_of(obj)
    if len(columns) == 2:
        yield from _dict_items(list(view.pick(obj, columns)), view)
    elif issubclass(cls, tuple) and type(names := getattr(cls, "_fields", None)) is tuple:
        yield from _by_name(dict(zip(names, columns[0], strict=False)))
    elif columns:
        is_set = issubclass(cls, (set, frozenset))
        for position, value in view.pick(obj, columns):
            if type(value) not in ATOMS and (not is_set or view.is_notable(value)):
                yield Member(paths.nth(position) if is_set else paths.item(position), value)


def _dict_items(rows: list[Item], view: View) -> Iterator[Member]:
    for position, key, value in rows:
        if type(value) not in ATOMS:
            yield Member(paths.value_under(key, position), value)
    for position, key, _ in rows:
        if type(key) not in ATOMS and view.is_notable(key):
            yield Member(paths.nth(position), key)


def _cells(cells: Cells, view: View) -> Iterator[Member]:
    """The cells of an object array that hold more than a number or a text."""
    if not _SCALARS.issuperset(map(type, cells.values)):
        for position, value in view.pick(cells.values, (cells.values,)):
            if type(value) not in _SCALARS:
                yield Member(cells.path(position), value)


def _handed_over(obj: Any, reduction: tuple[Any, ...], view: View) -> Iterator[Member]:
    """The members in `obj`'s reduction, each named as an attribute if it is one.

    The others are named by their place in the reduction. An attribute that `__getstate__` drops is
    not listed.
    """
    live = attributes(obj)
    names = {id(value): name for name, value in reversed(live.items()) if type(name) is str}
    for place, key, value in pickling.parts_of(type(obj), reduction):
        if type(value) in ATOMS:
            continue
        if key is not None and key[1] in live and live[key[1]] is value:
            yield Member(paths.attribute(key[1]), value)
        elif id(value) in names:
            yield Member(paths.attribute(names[id(value)]), value)
        elif view.is_notable(value):
            yield Member(place if key is None else place / paths.value_under(key[1], key[0]), value)
