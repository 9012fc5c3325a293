"""Long containers that share their items, as a list and its slices do.

Each tail was weighed alone, so what they share was counted more than once. Weighing them together
says who is charged for it, and leaving out one at a time says what each keeps to itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from closure_probe.capture.graph import Graph
from closure_probe.capture.tails import Scale, Tail

_TOLERANCE = 0.01
_MOST_TAILS = 5  # the work grows with the square of this


def are_overcounted(graph: Graph, total: int) -> bool:
    folded = sum(graph.sizes[tail] for tail in graph.tails)
    return folded > 0 and sum(graph.sizes) - total > folded * _TOLERANCE


def count_once(graph: Graph) -> None:
    """Move what the few large tails share to the spare vertex that follows each."""
    smallest = max(sum(graph.sizes[tail] for tail in graph.tails) * _TOLERANCE, 1)
    large = [vertex for vertex in graph.tails if graph.sizes[vertex] >= smallest]
    if not 2 <= len(large) <= _MOST_TAILS:
        return
    alone = [graph.sizes[vertex] for vertex in large]
    tails: list[Tail] = [graph.objects[vertex] for vertex in large]
    charged = _in_turn(tails)
    borrowers = [v for v, a, c in zip(large, alone, charged, strict=True) if a - c >= smallest]

    for position, vertex in enumerate(large):
        kept = charged[position]
        if later := [borrower for borrower in borrowers if borrower > vertex]:
            others = [*tails[:position], *tails[position + 1 :]]
            without = sum(_in_turn(others)) if len(others) > 1 else alone[1 - position]
            kept = min(max(sum(charged) - without, 0), kept)
            graph.sizes[vertex + 1] = charged[position] - kept
            graph.other_holders[vertex + 1] = later
        graph.sizes[vertex] = kept


def _in_turn(tails: Sequence[Tail]) -> list[int]:
    """What each tail adds to those before it."""
    scale = Scale(tails[0].memoized)
    return [sum(scale.weigh(chunk) or 0 for chunk in tail.chunks) for tail in tails]
