"""From a capture to findings. Each kind of finding is one module with a `find` function."""

from __future__ import annotations

from collections.abc import Iterable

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
from closure_probe.tree import Finding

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


def advise(trainable: Capture, space: Capture | None) -> tuple[Finding, ...]:
    """All findings: first those that stop a run, then by what they save."""
    findings = [finding for find in _FOR_TRAINABLES for finding in find(trainable)]
    if space is not None:
        findings += (finding for find in _FOR_PARAM_SPACES for finding in find(space))
    return _by_urgency(findings)


def _by_urgency(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda f: (f.code not in FATAL_CODES, -f.saves_bytes)))
