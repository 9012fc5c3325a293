"""`repeated-argument`: a large object that is passed by value to one call after another.

This runs in every `.remote()`, so most arguments cost only a look at their type. An object that may
be large is a *suspect* from the second time that its `id` is seen, and is reported once two of its
pickles in a row are equal. The `id` alone would not do: it can be reused, and an object that
changes between calls has to be sent again.

No pickling code runs for this. Ray pickles the call, and its reductions are replayed into a digest.
`share` and "raise" have to know before the call, and do so unless a suspect has code of the user's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.capture.objects.wrappers import carrier
from closure_probe.capture.sizing.counter import length_of, replay
from closure_probe.capture.sizing.reductions import NotRun, Reductions, as_nothing
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.compat import ray_store
from closure_probe.compat.names import loaded_class
from closure_probe.display import printable
from closure_probe.errors import ClosureTooLargeError
from closure_probe.guards import notices
from closure_probe.guards.examination import examine
from closure_probe.guards.session import SESSION, Terms
from closure_probe.routes import ARGUMENT
from closure_probe.settings import Settings
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

CODE = "repeated-argument"

_LARGE_BYTES = 10**6
_MOST_REMEMBERED = 4096
_MOST_LOOKED_AT = 32  # in one call, and among the items of one container
_LIGHT = frozenset({int, float, bool, type(None)})
_OPENED = frozenset({list, tuple, dict})

ArgumentPath = tuple[Any, ...]
"""An argument's position or keyword, and then the keys that lead into it."""


class Callee(NamedTuple):
    """The user's function, constructor or method that is being called."""

    name: str
    noun: str
    parameters: Sequence[str]
    terms: Terms


class Repeat(NamedTuple):
    """A large object that was passed before, and is to be stored once."""

    place: ArgumentPath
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


class Suspect(NamedTuple):
    place: ArgumentPath
    value: object
    history: History


def suspects_among(
    args: Sequence[Any], kwargs: Mapping[str, Any], is_method: bool
) -> list[Suspect]:
    """The objects in one call that may be large and repeated, each ahead of those inside it."""
    given = (*enumerate(args), *kwargs.items())
    pending: list[tuple[ArgumentPath, Any]] = [((k,), v) for k, v in given if type(v) not in _LIGHT]
    found, inside = [], set[int]()
    for place, value in pending:
        history = _history_of(value, is_method or len(place) > 1)
        if history and not history.is_closed:
            found.append(Suspect(place, value, history))
        is_opened = type(value) in _OPENED and not (history and history.repeats)
        if is_opened and len(inside) < _MOST_LOOKED_AT:
            items = value.items() if type(value) is dict else enumerate(value)
            for key, item in list(itertools.islice(items, _MOST_LOOKED_AT)):
                if type(item) not in _LIGHT and id(item) not in inside:
                    inside.add(id(item))
                    pending.append(((*place, key), item))
    return found


def watched(callee: Callee | None, suspects: list[Suspect]) -> Callee | None:
    """`callee`, if it is the user's and a guard applies. If not, the suspects are dismissed."""
    if callee and callee.terms.settings:
        return callee
    for suspect in suspects:
        suspect.history.is_closed = True
    return None


def check_before(callee: Callee, suspects: list[Suspect]) -> list[Repeat]:
    """Check what has to be known before the call, and take that out of `suspects`.

    Returns:
        Under `share`, the large objects that were passed before, each ahead of those inside it.
    """
    settings = callee.terms.settings
    if not (settings and (settings.share or settings.on_oversize == "raise")):
        return []
    return _check(
        callee, suspects, Reductions(closed_with=as_nothing), is_stored_once=settings.share
    )


@contextlib.contextmanager
def checked_after(callee: Callee, suspects: list[Suspect]) -> Iterator[None]:
    """Check the suspects once Ray has pickled them in the block."""
    record = Reductions(closed_with=as_nothing)
    with record.listening() if suspects else contextlib.nullcontext():
        yield
    _check(callee, suspects, record, is_stored_once=False)


def _check(
    callee: Callee, suspects: list[Suspect], record: Reductions, *, is_stored_once: bool
) -> list[Repeat]:
    """Add this call to each suspect's history. Any that `record` may not pickle stays listed."""
    found, repeating, waiting = [], list[ArgumentPath](), []
    for suspect in suspects:
        place, value, history = suspect
        if any(place[: len(outer)] == outer for outer in repeating):
            continue
        try:
            digest = _digest(value, record)
        except NotRun:
            waiting.append(suspect)
            continue
        if _is_news(history, digest, is_stored_once):
            _report(callee, suspect, record, is_stored_once)
        if history.repeats:
            repeating.append(place)
        if digest and is_stored_once:
            found.append(Repeat(place, value, digest))
    suspects[:] = waiting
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


def _is_news(history: History, digest: bytes | None, is_stored_once: bool) -> bool:
    """Add one more pickle to a history, and say whether it is the first to repeat."""
    is_equal, history.digest = digest is not None and digest == history.digest, digest
    is_news = is_equal and not history.repeats
    history.changes = 0 if is_equal else history.changes + 1
    history.repeats |= is_equal
    has_settled = history.changes > 3 if is_stored_once else is_equal or history.changes > 1
    history.is_closed = digest is None or has_settled
    return is_news


def _digest(value: object, record: Reductions) -> bytes | None:
    """A strong digest of the pickle of `value`, or None if that pickle is small or fails."""
    length, digest = 0, hashlib.sha256()

    def write(piece: Any) -> None:
        nonlocal length
        length += length_of(piece)
        digest.update(piece.raw() if hasattr(piece, "raw") else piece)

    try:
        with record.without_guesses():
            replay(value, write)
    except NotRun:
        raise
    except Exception:
        return None  # Ray says why
    return digest.digest() if length >= _LARGE_BYTES else None


def _report(callee: Callee, suspect: Suspect, record: Reductions, is_stored_once: bool) -> None:
    place, value, history = suspect
    settings, is_advice = callee.terms.settings or Settings(), history.is_advice
    path, is_nested = _path_of(place, callee.parameters), len(place) > 1
    report = examine(
        carrier({path: value}), ARGUMENT, settings, first_pass=FirstPass(record)
    ).report
    stores = (
        "so share=True stores its {} once" if is_stored_once else "and Ray stores its {} each time"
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


def _path_of(place: ArgumentPath, parameters: Sequence[str]) -> str:
    name, *keys = place
    if type(name) is int:
        name = parameters[name] if name < len(parameters) else f"args[{name}]"
    steps = (paths.item(key) if paths.is_literal(key) else paths.OTHER_ITEMS for key in keys)
    return str(functools.reduce(operator.truediv, steps, paths.variable(name)))
