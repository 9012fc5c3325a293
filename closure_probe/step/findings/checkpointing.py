"""What checkpointing a model's repeated layers would save, and a switch for it that is idle."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from closure_probe.paths import Path
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Life, PeakSnapshot, main_path
from closure_probe.tree import Finding
from closure_probe.usage import Role

_FEWEST_LAYERS, _DEEPEST_INDEX = 4, 3

Layers = dict[Path, list[Allocation]]


def inactive(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find checkpointing that is switched on, in a step that recomputes nothing."""
    switches, layers = snapshot.log.models.checkpointing, layers_of(snapshot)
    if not switches or not layers or _is_active(snapshot):
        return
    is_in_eval = not any(switches.values())
    if not (snapshot.log.backward_passes or (snapshot.ran_out and is_in_eval)):
        return
    made = [allocation for layer in layers.values() for allocation in layer]
    if any(allocation.place.makes_graph for allocation in made):
        name = min(switches, key=lambda path: len(path.steps))
        yield Finding(
            "inactive-checkpointing",
            main_path(made),
            f"{name} has checkpointing switched on, but "
            + ("ignores that in eval()." if is_in_eval else "no layer was recomputed."),
            "Call model.train() before the step. To keep dropout off, set its rate to 0."
            if is_in_eval
            else f"Its forward pass does not act on the switch. {how_to(layers)}",
            saving(snapshot, layers),
        )


def is_in_use(snapshot: PeakSnapshot) -> bool:
    return bool(snapshot.log.models.checkpointing) or _is_active(snapshot)


def _is_active(snapshot: PeakSnapshot) -> bool:
    return any(
        _layers_around(allocation.place.module)
        for allocation in snapshot.around
        if allocation.is_recomputed
    )


def layers_of(snapshot: PeakSnapshot, fewest: int = _FEWEST_LAYERS) -> Layers:
    """The allocations of each repeated layer, in the order of running, if there are enough."""
    made = [
        allocation
        for allocation in snapshot.by_role[Role.ACTIVATIONS]
        if not allocation.event.is_backward
    ]
    for depth in range(_DEEPEST_INDEX):
        layers: Layers = {}
        for allocation in made:
            if len(around := _layers_around(allocation.place.module)) > depth:
                layers.setdefault(around[depth], []).append(allocation)
        if len(layers) >= fewest:
            return layers
    return {}


@functools.lru_cache(maxsize=4096)
def _layers_around(module: Path | None) -> list[Path]:
    """The numbered layers that `module` is in, from the outside in."""
    if module is None:
        return []
    return [module.up_to(n + 1) for n, step in enumerate(module.steps) if step.is_index]


def how_to(layers: Layers) -> str:
    lists = list(dict.fromkeys(name.with_any_index() for name in layers))
    how = (
        f"Call each of {', '.join(map(str, lists))} through "
        "checkpoint(layer, x, use_reentrant=False), "
        "or call gradient_checkpointing_enable() on a Hugging Face model"
    )
    if _are_single_operators(layers):
        sequential, count = lists[0].up_to(len(lists[0].steps) - 1), _segment_count(len(layers))
        how = f"Call checkpoint_sequential({sequential}, {count}, x, use_reentrant=False)"
    return f"{how}. Each layer's forward pass then runs twice."


def _are_single_operators(layers: Layers) -> bool:
    """Such a layer has nothing inside it to drop, so several are checkpointed together."""
    return all(len({(a.place.module, a.operator) for a in layer}) == 1 for layer in layers.values())


def _segment_count(layer_count: int) -> int:
    return max(round(math.sqrt(layer_count)), 2)


def saving(snapshot: PeakSnapshot, layers: Layers) -> int:
    names = list(layers)
    segments = [[name] for name in names]
    if _are_single_operators(layers):
        length = len(names) // (count := _segment_count(len(names)))
        segments = [names[n * length : (n + 1) * length] for n in range(count - 1)]
    changes: dict[Allocation, Life] = {}
    for segment in segments:
        allocations = sorted((a for name in segment for a in layers[name]), key=lambda a: a.born)
        for of_one_pass in tensors.grouped(allocations, lambda a: a.place.round).values():
            changes |= _recomputed(of_one_pass, segment)
    return snapshot.saving(changes)


def share_kept(layers: Layers, count: float) -> float:
    """About what share of the activations stays, if the model has `count` layers like these."""
    if _are_single_operators(layers):
        return min(2 / math.sqrt(count), 1)
    outputs = (list(filter(_may_be_an_output, layer))[-1:] for layer in layers.values())
    return min(sum(map(total, outputs)) / sum(map(total, layers.values())) + 1 / count, 1)


def _recomputed(
    allocations: Sequence[Allocation], segment: Sequence[Path]
) -> dict[Allocation, Life]:
    """The lifetimes that one segment's allocations would have if it were checkpointed.

    What it saved for backward would live only from the start of the segment's own backward pass.
    Its output lives until then at least, as the next segment's input.
    """
    outputs = list(filter(_may_be_an_output, allocations))[-1:]
    saved = (
        (allocation, allocation.end)
        for allocation in allocations
        if allocation.end and allocation.end.is_backward
    )
    own = [
        allocation
        for allocation, end in saved
        if not {*segment}.isdisjoint(_layers_around(end.place.module))
    ]
    start = min((allocation.died for allocation in own), default=0) - 1
    changes = {allocation: Life(allocation.size, start, allocation.died) for allocation in own}
    return changes | {a: Life(a.size, a.born, max(a.died, start)) for a in outputs}


def _may_be_an_output(allocation: Allocation) -> bool:
    """Whether this looks like a layer's output.

    A layer's last allocation need not be: a norm's statistics and a pooling's indices come later.
    """
    is_float = allocation.form is not None and "float" in allocation.form.dtype
    return is_float and len(allocation.shape) > 1 and allocation.shape[-1] > 1
