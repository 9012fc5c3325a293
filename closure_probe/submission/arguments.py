"""`repeated-argument`: a large object that is passed by value to one call after another.

This runs in every `.remote()`, so most arguments cost only a look at their type. An object that may
be large is pickled from the second time that its `id` is seen, and is reported once two pickles in
a row are equal. The `id` alone would not do: it can be reused, and an object that changes between
calls has to be sent again.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.pickling import PROTOCOL
from closure_probe.capture.objects.wrappers import carrier
from closure_probe.capture.sizing.counter import length_of
from closure_probe.compat import ray_core, ray_store
from closure_probe.compat.classes import loaded_class
from closure_probe.compat.picklers import pickler_class
from closure_probe.display import printable
from closure_probe.errors import ClosureTooLargeError
from closure_probe.routes import ARGUMENT
from closure_probe.settings import Settings
from closure_probe.sizes import format_size
from closure_probe.submission import notices
from closure_probe.submission.decision import examine_under
from closure_probe.submission.session import SESSION, Terms
from closure_probe.tree import Finding

CODE = "repeated-argument"

_LARGE_BYTES = 10**6
_MOST_REMEMBERED = 4096
_MOST_LOOKED_AT = 32  # in one call, and among the items of one container
_LIGHT = frozenset({int, float, bool, type(None)})
_OPENED = frozenset({list, tuple, dict})

Place = tuple[Any, ...]
"""An argument's position or keyword, and then the keys that lead into it."""


class Callee(NamedTuple):
    """The user's function, constructor or method that is being called."""

    name: str
    noun: str
    parameters: Sequence[str]
    terms: Terms


class Repeat(NamedTuple):
    """A large object that was passed before, and is to be stored once."""

    place: Place
    value: object
    digest: bytes


@dataclasses.dataclass
class History:
    """What the pickles of the object at one `id` have shown."""

    is_advice: bool
    """Only a whole argument of a task or constructor is held to a budget. Any other is advice."""
    digest: bytes | None = None
    changes: int = 0
    """How many pickles in a row have differed from the one before."""
    repeats: bool = False
    is_closed: bool = False
    """Whether to stop pickling it: it is small, keeps changing, or has been reported."""


def check(
    describe: Callable[[], Callee | None],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_method: bool,
) -> list[Repeat]:
    """Note the arguments of one call, and report any that is now known to repeat.

    `describe` is slow, and so is asked last. It returns None for a call that is not the user's.

    Returns:
        Under `share`, the large objects that were passed before, each ahead of those inside it.
    """
    given = (*enumerate(args), *kwargs.items())
    pending: list[tuple[Place, Any]] = [((k,), v) for k, v in given if type(v) not in _LIGHT]
    found, inside = [], set[int]()
    for place, value in pending:
        history = _history_of(value, is_method or len(place) > 1)
        if history and not history.is_closed and (digest := _note(history, describe, place, value)):
            found.append(Repeat(place, value, digest))
        is_opened = type(value) in _OPENED and not (history and history.repeats)
        if is_opened and len(inside) < _MOST_LOOKED_AT:
            items = value.items() if type(value) is dict else enumerate(value)
            for key, item in list(itertools.islice(items, _MOST_LOOKED_AT)):
                if type(item) not in _LIGHT and id(item) not in inside:
                    inside.add(id(item))
                    pending.append(((*place, key), item))
    return found


def _history_of(value: Any, is_advice: bool) -> History | None:
    """None for what is surely small, or is seen for the first time."""
    cls = type(value)
    if cls is str or cls is bytes:
        if (size := len(value)) < _LARGE_BYTES:
            return None
    elif cls in _OPENED or cls is set:
        size = len(value)
    elif cls is ray_store.ref_class():
        return None
    else:
        size = value.nbytes if cls is loaded_class("numpy.ndarray") else 0
    seen, key = SESSION.arguments, (id(value), cls, size, is_advice)
    if (history := seen.get(key)) is None:
        if len(seen) >= _MOST_REMEMBERED:
            seen.clear()
        seen[key] = History(is_advice)
    return history


def _note(
    history: History, describe: Callable[[], Callee | None], place: Place, value: object
) -> bytes | None:
    """Add one more call to the history of `value`. Return its digest if it is to be stored once."""
    callee = describe()
    settings = callee.terms.settings if callee else None
    if callee is None or settings is None or (digest := _digest(value)) is None:
        history.is_closed = True
        return None
    is_equal, history.digest = digest == history.digest, digest
    is_news = is_equal and not history.repeats
    history.changes = 0 if is_equal else history.changes + 1
    history.repeats |= is_equal
    history.is_closed = history.changes > 3 if settings.share else is_equal or history.changes > 1
    if is_news:
        _report(callee, settings, place, value, history.is_advice)
    return digest if settings.share else None


def _digest(value: object) -> bytes | None:
    """A strong digest of the pickle of `value`, or None if that pickle is small or fails."""
    length, digest = 0, hashlib.sha256()

    def write(piece: Any) -> None:
        nonlocal length
        length += length_of(piece)
        digest.update(piece.raw() if hasattr(piece, "raw") else piece)

    try:
        with ray_core.dry_run():
            pickler_class()(types.SimpleNamespace(write=write), PROTOCOL).dump(value)
    except Exception:
        return None  # Ray is about to say why
    return digest.digest() if length >= _LARGE_BYTES else None


def _report(
    callee: Callee, settings: Settings, place: Place, value: object, is_advice: bool
) -> None:
    path, is_nested = _path_of(place, callee.parameters), len(place) > 1
    report = examine_under(settings, carrier({path: value}), ARGUMENT).report
    stores = (
        "so share=True stores its {} once" if settings.share else "and Ray stores its {} each time"
    )
    receives = "has to call ray.get on it" if is_nested else "gets the value, with no ray.get"
    finding = Finding(
        CODE,
        path,
        f"It is passed by value again and again, {stores.format(format_size(report.total_bytes))}.",
        f"Call ref = ray.put({path}) once, and pass ref in its place. "
        f"The {callee.noun} {receives}.",
        report.total_bytes,
    )
    report = dataclasses.replace(report, name=callee.name, findings=(finding,))
    for listener in callee.terms.guards if is_advice else callee.terms.listeners:
        listener(report)
    headline = printable(f"{report.name} gets the same {path} in each call.")
    is_over = report.total_bytes > settings.budget_bytes and not (is_advice or settings.share)
    if not is_over or settings.on_oversize == "offload":
        notices.log_finding(report, CODE)
    elif settings.on_oversize == "raise":
        raise ClosureTooLargeError(headline, report)
    else:
        notices.warn_of_size(headline, report)


def _path_of(place: Place, parameters: Sequence[str]) -> str:
    name, *keys = place
    if type(name) is int:
        name = parameters[name] if name < len(parameters) else f"args[{name}]"
    steps = (paths.item(key) if paths.is_literal(key) else paths.OTHER_ITEMS for key in keys)
    return str(functools.reduce(operator.truediv, steps, paths.variable(name)))
