"""After memory has run out, the remedies under which the whole step would have fitted.

The rest of the step never ran, so there is nothing to replay. Its need is estimated instead: from
the allocation that failed, the share of the model that had run, and the weights that still lack
their gradients and optimizer state.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from closure_probe.sizes import format_size
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import PeakSnapshot, main_path, most_of
from closure_probe.step.analysis.still_needed import StillNeeded
from closure_probe.step.findings import checkpointing, choices, precision
from closure_probe.tree import Finding
from closure_probe.usage import Role

_USABLE = 0.85
"""The share of the room that a remedy may count on. The allocator wastes some of the rest."""
_MOST_PARTS = 1024


@dataclass(frozen=True)
class _Need:
    standing: float
    gradients: float
    state: float
    scratch: float
    batch: float
    scratch_in_turn: float = 0
    accumulates: bool = False

    @property
    def bytes(self) -> int:
        in_backward = self.batch + self.gradients * self.accumulates
        return round(self.standing + self.state + max(in_backward, self.gradients + self.scratch))


class _Remedy(NamedTuple):
    code: str
    fix: str
    apply: Callable[[_Need], _Need]


def what_would_fit(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Offer each remedy that is enough. If none is, offer the useful ones and say so."""
    if (failure := snapshot.failure) is None:
        return
    failed = failure.allocation
    batch = list(choices.of_the_batch(snapshot))
    if not failed.place.is_in_optimizer:
        batch.append(failed)
    progress = _progress(snapshot, failed)
    need = _need(snapshot, failed, batch, progress)
    room = failure.room
    usable = None if room is None else min(snapshot.bytes + room, need.bytes) * _USABLE
    remedies = list(_remedies(snapshot, batch, need, progress, usable))
    enough = [remedy for remedy in remedies if usable and remedy.apply(need).bytes <= usable]
    useful = enough or [
        remedy for remedy in remedies if remedy.apply(need).bytes <= need.bytes * 5 / 6
    ]
    together = functools.reduce(lambda so_far, remedy: remedy.apply(so_far), useful, need).bytes
    message = f"The whole step would need about {format_size(need.bytes)}"
    for code, fix, apply in useful:
        left = apply(need).bytes
        outcome = f"With this change it needs about {format_size(left)}"
        if enough:
            outcome += ", which fits"
        elif usable:
            outcome = f"No single change is enough. {outcome}"
            if len(useful) > 1:
                verdict = "which fits" if together <= usable else "which is still too much"
                outcome += f", and with all of these {format_size(together)}, {verdict}"
        yield Finding(code, main_path([failed]), f"{message}. {outcome}.", fix, need.bytes - left)


def _progress(snapshot: PeakSnapshot, failed: Allocation) -> float:
    """The share of the model's layers that had run, or 1 if memory ran out after all of them."""
    call = failed.place.model_call
    if call is None or call.module is None or failed.event.is_backward:
        return 1
    ran = {
        allocation.place.module
        for allocation in (*snapshot.around, failed)
        if allocation.place.model_call is call
    }
    return min(len(ran) / (snapshot.log.models.layer_counts[call.module.root] or 1), 1)


def _need(
    snapshot: PeakSnapshot, failed: Allocation, batch: list[Allocation], progress: float
) -> _Need:
    needed = snapshot.log.still_needed.get(failed.event.record.device, StillNeeded())
    live = {
        role: total(snapshot.live(allocations)) for role, allocations in snapshot.by_role.items()
    }
    gradients, state = live.get(Role.GRADIENTS, 0), live.get(Role.OPTIMIZER, 0)
    passing = live.get(Role.ACTIVATIONS, 0) + live.get(Role.TEMPORARIES, 0)
    standing = snapshot.bytes - gradients - state - passing
    size = most_of(batch)
    if not _is_training(snapshot, failed):
        return _Need(standing + gradients + state, 0, 0, 0, size)
    if not (failed.event.is_backward or failed.place.is_in_optimizer):
        size = size / progress + 2 * max(
            allocation.size for allocation in batch
        )  # for gradients in flight
    gradients, state = gradients + needed.gradients, state + needed.state
    return _Need(standing, gradients, state, needed.scratch, size, needed.scratch_in_turn)


def _is_training(snapshot: PeakSnapshot, failed: Allocation) -> bool:
    has_graph = any(allocation.place.makes_graph for allocation in (*snapshot.allocations, failed))
    return has_graph or failed.event.is_backward or failed.place.is_in_optimizer


def _remedies(
    snapshot: PeakSnapshot,
    batch: list[Allocation],
    need: _Need,
    progress: float,
    usable: float | None,
) -> Iterator[_Remedy]:
    if not any(allocation.place.module for allocation in batch):
        return  # no model has run, so this is no step
    is_training = bool(need.gradients)
    if need.scratch > need.scratch_in_turn:
        in_turn = functools.partial(dataclasses.replace, scratch=need.scratch_in_turn)
        yield _Remedy(choices.FOREACH_CODE, "Pass foreach=False to the optimizer.", in_turn)
    if need.state >= 1.5 * need.gradients > 0:
        lighter = functools.partial(dataclasses.replace, state=0, scratch=0)
        yield _Remedy(choices.OPTIMIZER_CODE, choices.LIGHTER_OPTIMIZER, lighter)

    def split(parts: int, need: _Need) -> _Need:
        return dataclasses.replace(need, batch=need.batch / parts, accumulates=True)

    most = min((a.shape[0] for a in snapshot.by_role[Role.INPUTS] if a.shape), default=_MOST_PARTS)
    counts = [2**n for n in range(1, _MOST_PARTS.bit_length()) if 2**n <= most]
    fitting = (n for n in counts if usable and split(n, need).bytes <= usable)
    if counts:
        # If no number is enough, take one that leaves little of the batch.
        small = (n for n in counts if not usable or need.batch / n <= usable / 8)
        parts = next(fitting, 0) or max(
            next(small, counts[-1]), min(choices.MICRO_BATCHES, counts[-1])
        )
        fix = f"Split each batch in {parts}, and run the parts in turn."
        fix = choices.accumulating(parts) if is_training else fix
        yield _Remedy(choices.ACCUMULATION_CODE, fix, functools.partial(split, parts))

    layers = checkpointing.layers_of(snapshot, fewest=2)
    if is_training and len(layers) / progress >= 4 and not checkpointing.is_in_use(snapshot):
        kept = checkpointing.share_kept(layers, len(layers) / progress)
        yield _Remedy(choices.CHECKPOINTING_CODE, checkpointing.how_to(layers), _scaling(kept))
    if changes := precision.under_autocast(batch, []):
        kept = most_of(changes.get(allocation) or allocation for allocation in batch) / most_of(
            batch
        )
        yield _Remedy(choices.BFLOAT16_CODE, choices.AUTOCAST, _scaling(kept, casts_weights=True))


def _scaling(kept: float, *, casts_weights: bool = False) -> Callable[[_Need], _Need]:
    return lambda need: dataclasses.replace(
        need, batch=need.batch * kept + casts_weights * need.gradients / 2
    )
