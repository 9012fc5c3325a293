"""From a capture to findings. Each kind of finding is one module with a `find` function."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from closure_probe.advice import (
    already_passed,
    array_views,
    cuda,
    equal_copies,
    module_globals,
    object_arrays,
    param_space,
    rnn_weights,
    storages,
    unloadable,
    unpicklable,
    unread,
    unregistered_modules,
    whole_tables,
)
from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture
from closure_probe.display import printable
from closure_probe.errors import describe_error
from closure_probe.tree import Finding

Finder = Callable[[Capture, Situation], Iterable[Finding | str]]
"""A finder may also yield a text, which becomes a note on what it could not find out."""

_FOR_TRAINABLES = (
    unpicklable.find,
    unloadable.find,
    already_passed.find,
    unread.find,
    rnn_weights.find,
    storages.find,
    array_views.find,
    whole_tables.find,
    equal_copies.find,
    object_arrays.find,
    module_globals.find,
    cuda.find,
    unregistered_modules.find,
)
_FOR_PARAM_SPACES = (unpicklable.find, unloadable.find, param_space.find, cuda.find)

FATAL_CODES = ("unpicklable", "unloadable")

logger = logging.getLogger("closure_probe")


class Advice(NamedTuple):
    findings: tuple[Finding, ...]
    """First those that stop a run, and then by what they save."""
    on_code: tuple[Finding, ...]
    """The same, without those on the search space."""
    notes: tuple[str, ...]


def advise(situation: Situation, space: Capture | None) -> Advice:
    on_code = [*_said(_FOR_TRAINABLES, situation.code, situation)]
    on_space = [*_said(_FOR_PARAM_SPACES, space, situation)] if space else []
    notes = tuple(each for each in on_code + on_space if isinstance(each, str))
    return Advice(_by_urgency(on_code + on_space), _by_urgency(on_code), notes)


def _said(
    finders: Iterable[Finder], capture: Capture, situation: Situation
) -> Iterator[Finding | str]:
    """What each finder yields before any error, which is logged: the report stands without it."""
    for find in finders:
        try:
            yield from find(capture, situation)
        except Exception as error:
            kind, cause = find.__module__.rpartition(".")[2], printable(describe_error(error))
            logger.warning("closure_probe skipped its advice on %s, which raised %s", kind, cause)


def _by_urgency(said: Iterable[Finding | str]) -> tuple[Finding, ...]:
    findings = (each for each in said if isinstance(each, Finding))
    return tuple(sorted(findings, key=lambda f: (f.code not in FATAL_CODES, -f.saves_bytes)))
