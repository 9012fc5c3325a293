"""`repeated-argument`: a large object that is passed by value to one task after another.

This runs in every `.remote()`, so most arguments cost only a look at their type. An argument that
may be large is pickled the second and third time that its `id` is seen, and is reported if both
pickles are equal. The `id` alone would not do: it can be reused, and an object that changes between
calls has to be sent again.
"""

from __future__ import annotations

import dataclasses
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from closure_probe.capture.objects.pickling import PROTOCOL
from closure_probe.capture.objects.wrappers import (
    carrier,
    is_class,
    layers,
    name_of,
    parameter_names,
)
from closure_probe.capture.sizing.counter import length_of
from closure_probe.compat import ray_core, ray_store
from closure_probe.compat.classes import loaded_class
from closure_probe.compat.picklers import pickler_class
from closure_probe.display import printable
from closure_probe.errors import ClosureTooLargeError
from closure_probe.report import Report
from closure_probe.sizes import format_size
from closure_probe.submission import notices
from closure_probe.submission.decision import examine_under
from closure_probe.submission.route import Route
from closure_probe.submission.session import SESSION, Listener
from closure_probe.submission.settings import Settings
from closure_probe.tree import Finding, Wording

CODE = "repeated-argument"

_LARGE_BYTES = 10**6
_MOST_REMEMBERED = 4096
_LIGHT = frozenset({int, float, bool, type(None)})
_SIZED = frozenset({list, tuple, dict, set})
_ROUTE = Route(
    "argument", Wording("Ray stores an argument anew for each call.", ""), can_enclose=False
)
_SEEN, _DISMISSED = object(), object()


def check(
    remote: Any,
    applies: Callable[[Any], bool],
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Note the arguments of one call, and report any that is now seen for the third time.

    `applies` says whether `remote` is the user's. It is slow, and so is asked last.
    """
    for value in (*(args or ()), *kwargs.values()) if kwargs else args or ():
        if type(value) not in _LIGHT and _is_third_time(value, remote, applies):
            _report(remote, next(_names_of(value, remote, args or (), kwargs or {})), value)


def _is_third_time(value: Any, remote: Any, applies: Callable[[Any], bool]) -> bool:
    cls = type(value)
    if cls is str or cls is bytes:
        if (size := len(value)) < _LARGE_BYTES:
            return False
    elif cls in _SIZED:
        size = len(value)
    elif cls is ray_store.ref_class():
        return False
    else:
        size = value.nbytes if cls is loaded_class("numpy.ndarray") else 0
    seen, key = SESSION.arguments, (id(value), cls, size)
    earlier = seen.get(key)
    if earlier is None:
        if len(seen) >= _MOST_REMEMBERED:
            seen.clear()
        seen[key] = _SEEN
    elif earlier is not _DISMISSED:
        terms = SESSION.terms_for(remote)
        digest = _digest(value) if terms and terms.settings and applies(remote) else None
        seen[key] = digest if earlier is _SEEN and digest is not None else _DISMISSED
        return bool(digest == earlier)
    return False


def _digest(value: object) -> int | None:
    """A checksum of the pickle of `value`, or None if that pickle is small or fails."""
    length = checksum = 0

    def write(piece: Any) -> None:
        nonlocal length, checksum
        length += length_of(piece)
        checksum = zlib.crc32(piece.raw() if hasattr(piece, "raw") else piece, checksum)

    try:
        with ray_core.dry_run():
            pickler_class()(types.SimpleNamespace(write=write), PROTOCOL).dump(value)
    except Exception:
        return None  # Ray is about to say why
    return checksum if length >= _LARGE_BYTES else None


def _names_of(
    value: object, remote: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[str]:
    names = parameter_names(layers(remote)[-1])
    for position, each in enumerate(args):
        if each is value:
            yield names[position] if position < len(names) else f"args[{position}]"
    yield from (name for name, each in kwargs.items() if each is value)


def _report(remote: Any, name: str, value: object) -> None:
    terms, code = SESSION.terms_for(remote), layers(remote)[-1]
    if terms is None or terms.settings is None:
        return
    report = examine_under(terms.settings, carrier({name: value}), _ROUTE).report
    finding = Finding(
        CODE,
        name,
        f"It is passed by value again and again, and Ray stores its "
        f"{format_size(report.total_bytes)} each time.",
        f"Call ref = ray.put({name}) once, and pass ref in its place. The "
        f"{'constructor' if is_class(code) else 'task'} gets the value, with no ray.get.",
        report.total_bytes,
    )
    _act(
        dataclasses.replace(report, name=name_of(code), findings=(finding,)),
        terms.listeners,
        terms.settings,
    )


def _act(report: Report, listeners: list[Listener], settings: Settings) -> None:
    for listener in listeners:
        listener(report)
    headline = printable(f"{report.name} gets the same {report.findings[0].path} in each call.")
    if report.total_bytes <= settings.budget_bytes or settings.on_oversize == "offload":
        notices.log_finding(report)
    elif settings.on_oversize == "raise":
        raise ClosureTooLargeError(headline, report)
    else:
        notices.warn_of_size(headline, report)
