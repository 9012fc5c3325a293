"""From a capture to findings. Each kind of finding is one function in the tables below.

It takes the capture and the user's `Situation`, and yields a `Tip` for each thing to change.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from closure_probe.advice import (
    copies,
    failures,
    models,
    stored_data,
    submissions,
    tips,
    unread,
    views,
)
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import URGENT_CODES, Tip
from closure_probe.capture.naming.entries import Capture
from closure_probe.display import printable
from closure_probe.errors import describe_error
from closure_probe.tree import Finding

Said = Tip | Finding | str
"""A `Finding` saves nothing in the pickle. A text is a note on what could not be found out."""

Finder = Callable[[Capture, Situation], Iterable[Said]]

_FOR_TRAINABLES = (
    failures.unpicklable,
    failures.unloadable,
    submissions.owned_references,
    stored_data.already_passed,
    unread.unread_attributes,
    models.split_rnn_weights,
    views.tensor_views,
    views.array_views,
    views.whole_tables,
    copies.equal_copies,
    views.object_arrays,
    submissions.module_globals,
    models.cuda_tensors,
    models.unregistered_modules,
    submissions.caveats,
)
_FOR_PARAM_SPACES = (
    failures.unpicklable,
    failures.unloadable,
    submissions.heavy_config_values,
    models.cuda_tensors,
)

logger = logging.getLogger("closure_probe")


class Advice(NamedTuple):
    findings: tuple[Finding, ...]
    """First those that stop a run, and then by what they save."""
    on_code: tuple[Finding, ...]
    """The same, without those on the search space."""
    notes: tuple[str, ...]
    remaining_bytes: int | None
    """The size of the code once all fixes are made, or None if none of them is about its pickle."""


def advise(situation: Situation, space: Capture | None) -> Advice:
    code = situation.code
    said = [*_said(_FOR_TRAINABLES, code, situation)]
    on_space = [*_said(_FOR_PARAM_SPACES, space, situation)] if space else []
    found = tips.compatible(
        sorted((remark for remark in said if isinstance(remark, Tip)), key=_urgency)
    )
    counted: list[Tip] = []
    with _unless_it_fails(unread.whole_objects_first):
        found, counted = unread.whole_objects_first(code, found)
    on_code: list[Said] = [*found, *(remark for remark in said if not isinstance(remark, Tip))]

    saved = tips.saved_by(found + counted)
    is_changed = saved or code.graph.failures
    return Advice(
        _by_urgency(on_code + on_space),
        _by_urgency(on_code),
        tuple(remark for remark in on_code + on_space if isinstance(remark, str)),
        max(code.root.bytes - saved, 0) if is_changed else None,
    )


def _said(finders: Iterable[Finder], capture: Capture, situation: Situation) -> Iterator[Said]:
    for find in finders:
        with _unless_it_fails(find):
            yield from find(capture, situation)


@contextlib.contextmanager
def _unless_it_fails(step: Callable[..., object]) -> Iterator[None]:
    """Log an error in one kind of advice, since the report stands without it."""
    try:
        yield
    except Exception as error:
        kind, cause = step.__name__.replace("_", " "), printable(describe_error(error))
        logger.warning("closure_probe skipped its advice on %s, which raised %s", kind, cause)


def _by_urgency(said: Iterable[Said]) -> tuple[Finding, ...]:
    findings = (remark.finding if isinstance(remark, Tip) else remark for remark in said)
    return tuple(
        sorted((finding for finding in findings if not isinstance(finding, str)), key=_urgency)
    )


def _urgency(remark: Tip | Finding) -> tuple[bool, int]:
    return remark.code not in URGENT_CODES, -remark.saves_bytes
