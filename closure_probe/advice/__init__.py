"""From a capture to findings. Each kind of finding is one module with a `find` function."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator

from closure_probe.advice import (
    already_passed,
    cuda,
    param_space,
    rnn_weights,
    storages,
    unloadable,
    unpicklable,
    unread,
    unregistered_modules,
)
from closure_probe.capture.entries import Capture
from closure_probe.errors import describe_error
from closure_probe.paths import printable
from closure_probe.tree import Finding

Finder = Callable[[Capture], Iterable[Finding]]

_FOR_TRAINABLES = (
    unpicklable.find,
    unloadable.find,
    already_passed.find,
    unread.find,
    rnn_weights.find,
    storages.find,
    cuda.find,
    unregistered_modules.find,
)
_FOR_PARAM_SPACES = (unpicklable.find, unloadable.find, param_space.find, cuda.find)

FATAL_CODES = ("unpicklable", "unloadable")

logger = logging.getLogger("closure_probe")


def advise(trainable: Capture, space: Capture | None) -> tuple[Finding, ...]:
    """All findings: first those that stop a run, then by what they save."""
    jobs: list[tuple[Finder, Capture]] = [(find, trainable) for find in _FOR_TRAINABLES]
    jobs += [(find, space) for find in _FOR_PARAM_SPACES if space is not None]
    return _by_urgency(finding for job in jobs for finding in _tried(*job))


def _tried(find: Finder, capture: Capture) -> Iterator[Finding]:
    """What `find` yields before any error, which is logged: the report stands without the rest."""
    try:
        yield from find(capture)
    except Exception as error:
        kind, cause = find.__module__.rpartition(".")[2], printable(describe_error(error))
        logger.warning("closure_probe skipped its advice on %s, which raised %s", kind, cause)


def _by_urgency(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda f: (f.code not in FATAL_CODES, -f.saves_bytes)))
