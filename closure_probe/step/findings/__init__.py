"""Advice on a step. A `PeakSnapshot` goes in, and findings come out.

Read `diagnose`, below, first. Each kind of finding is one function in another module. A *fault* is
a mistake in the program. A *choice*, whose code starts with `consider-`, saves memory at a price.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from closure_probe.step.analysis.snapshot import PeakSnapshot
from closure_probe.step.findings import (
    after_failure,
    checkpointing,
    choices,
    models,
    piles,
    precision,
    retained,
    statements,
)
from closure_probe.tree import Finding

Finder = Callable[[PeakSnapshot], Iterable[Finding]]

_MISTAKES: tuple[Finder, ...] = (
    statements.mask_indexing,
    statements.copied_views,
    statements.reduced_broadcasts,
    retained.pinning_views,
    piles.in_cycles_and_tracebacks,
    retained.graphs_with_tensors,
    piles.ever_longer,
    piles.in_containers,
    piles.in_graphs,
    retained.unread_variables,
    retained.loaded_checkpoints,
    checkpointing.inactive,
    retained.unused_graphs,
)
_DESIGNS: tuple[Finder, ...] = (models.logits, models.attention)
_GRAPHS_HOLDERS = {piles.CYCLE_CODE, piles.EXCEPTION_CODE, retained.RETAINED_CODE}
_LEAK_CODES = {*_GRAPHS_HOLDERS, piles.PILE_CODE, piles.GATHERED_CODE, piles.LEFT_CODE}
_EXPLAINED_BY = dict.fromkeys(
    (retained.RETAINED_CODE, retained.UNUSED_CODE, retained.UNUSED_CHOICE_CODE), _GRAPHS_HOLDERS
)
"""A finding is left out beside one that has the deeper cause of the same memory."""
_FREE_CODES = (choices.FOREACH_CODE, precision.CACHE_CODE, retained.LOADED_CODE)
_LAST_RESORTS: tuple[Finder, ...] = (statements.large_temporaries, retained.bare_graphs)


def diagnose(snapshot: PeakSnapshot) -> list[Finding]:
    """The findings for a snapshot: faults and then choices, each with the largest saving first.

    Of the choices, those that leave training as it is come before all others.

    A line gets only its first kind of mistake, the most specific. If fixing a mistake would save
    over a fifth of the peak, the general choices are left out: they would be figured from a peak
    that is about to go. So they are after a leak has filled the memory, as it would again.
    """
    if not snapshot.bytes:
        return []
    mistakes = _unless_taken(snapshot, _MISTAKES, [])
    has_fault = not all(finding.is_choice for finding in mistakes)
    designs = [] if has_fault else [finding for find in _DESIGNS for finding in find(snapshot)]
    mistakes += _unless_taken(snapshot, _LAST_RESORTS, [*mistakes, *designs])
    matters = any(finding.saves_bytes * 5 > snapshot.bytes for finding in mistakes)
    matters |= snapshot.ran_out and any(map(is_leak, mistakes))
    remedies = after_failure.what_would_fit if snapshot.failure else choices.for_a_whole_step
    found = [*mistakes, *designs]
    if not matters:
        found += remedies(snapshot)
    return sorted(found, key=lambda f: (f.is_choice, f.code not in _FREE_CODES, -f.saves_bytes))


def is_leak(finding: Finding) -> bool:
    return finding.code in _LEAK_CODES and finding.saves_bytes > 0


def _unless_taken(
    snapshot: PeakSnapshot, finders: Iterable[Finder], known: list[Finding]
) -> list[Finding]:
    """Run `finders` in order, and keep their findings on lines that have no fault yet."""
    found: list[Finding] = []
    for find in finders:
        taken = {finding.path for finding in (*known, *found) if not finding.is_choice}
        codes = {finding.code for finding in (*known, *found)}
        found += (
            finding
            for finding in find(snapshot)
            if finding.path not in taken and codes.isdisjoint(_EXPLAINED_BY.get(finding.code, ()))
        )
    return found
