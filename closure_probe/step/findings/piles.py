"""Growth: memory that one pass of a loop makes, and that is still there passes later.

What to do about it depends on its holder: a container, an exception, a cycle or a graph.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from closure_probe.capture.objects.referrers import Held
from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.graphs import SEVERAL
from closure_probe.step.analysis.snapshot import PeakSnapshot, main_path, path_of, shrunk
from closure_probe.step.findings.retained import KEEP_NO_GRAPH, RETAINED_CODE
from closure_probe.tree import Finding
from closure_probe.usage import Role

PILE_CODE = "piled-up"
GATHERED_CODE = "gathered-predictions"
CYCLE_CODE = "reference-cycle"
EXCEPTION_CODE = "kept-exception"
LEFT_CODE = "left-by-trials"

_SMALLEST_PILE, _SLOW_LEAK, _MANY_PASSES = 2**16, 2**20, 8
_UNKNOWN = Path("Something that no variable leads to")
_JOINING = ("aten::cat", "aten::concat", "aten::concatenate", "aten::stack", "aten::vstack")
_TRAINERS_FILE = re.compile(r"transformers[/\\]trainer\w*\.py$")

_KEEP_LESS = (
    "Keep only what is needed of each, such as a mean or an .item(), or empty it after each pass. "
    "If a hook fills it, remove() the hook when it has served."
)
_REDUCE_EACH = (
    "Reduce each batch before keeping it, as with logits.argmax(-1), or update the metric batch "
    "by batch."
)
_REDUCE_IN_TRAINER = (
    "Pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1) to the Trainer, "
    "or set prediction_loss_only=True. On a GPU, eval_accumulation_steps moves them to the CPU."
)
_BREAK_THE_CYCLE = (
    "Break the cycle when the pass ends, or make one of its references a weakref. Calling "
    "gc.collect() after each pass works too, and is slow."
)
_KEEP_NO_FRAMES = "Keep repr(error) or traceback.format_exc() in place of the exception."
_CARRY_NO_GRAPH = "Detach what one pass hands to the next, or update it under torch.no_grad()."
_NO_GRAPH_IN_GRAD = (
    "backward(create_graph=True) leaves a graph in each .grad. Call torch.autograd.grad in its "
    "place, or set each .grad to None when the pass ends."
)


def in_containers(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find containers that gain tensors on each pass of a loop, or from forward hooks."""
    by_holder: dict[Path, list[Allocation]] = collections.defaultdict(list)
    # An ensemble's gradients and optimizers come from several passes too, and then grow no more.
    made = (a for a in snapshot.allocations if a.role not in (Role.GRADIENTS, Role.OPTIMIZER))
    for alike in tensors.by_maker(made):
        allocations = tensors.piled(alike)
        if not allocations and alike[0].role in tensors.MADE_BY_THE_STEP:
            allocations = alike
        if len(allocations) >= SEVERAL and (holder := _container(allocations, snapshot)):
            by_holder[holder] += allocations
    for holder, allocations in by_holder.items():
        more = _gained_between_windows(holder, snapshot)
        if not _matters(allocations, snapshot, more) or holder in snapshot.log.awaited:
            continue
        if tensors.rounds(allocations) >= SEVERAL:
            yield _from_passes(holder, allocations, snapshot)
        elif all(_is_kept_only_by_hook(allocation, snapshot) for allocation in allocations):
            size, saving = (
                format_size(total(allocations)),
                snapshot.saving(shrunk(allocations[:-1], 0)),
            )
            message = (
                f"{holder} holds {len(allocations):,} outputs of hooked modules, {size} in all."
            )
            yield Finding(PILE_CODE, main_path(allocations), message, _KEEP_LESS, saving)


def _container(allocations: Sequence[Allocation], snapshot: PeakSnapshot) -> Path | None:
    keeper = snapshot.log.keepers.get(allocations[0].maker)
    if keeper and keeper.how is not Held.BY_UNKNOWN:
        return keeper.path if keeper.how is Held.BY_VARIABLE else None
    # A list that a comprehension is still filling has no variable either, and is gone by the end.
    is_for_good = keeper and not any(allocation.end for allocation in allocations)
    return tensors.container_of(allocations) or (_UNKNOWN if is_for_good else None)


def _gained_between_windows(holder: Path, snapshot: PeakSnapshot) -> int:
    stocks = snapshot.log.stocks if snapshot.log.has_paused else ()
    return sum(stock.size for stock in stocks if holder.is_within(stock.holder.path))


def _matters(pile: Sequence[Allocation], snapshot: PeakSnapshot, more: int = 0) -> bool:
    """Whether a pile is much of the peak, or has grown so often that it is likely to go on."""
    if not pile or (size := total(pile) + more) < _SMALLEST_PILE:
        return False
    is_steady = size >= _SLOW_LEAK and tensors.rounds(pile) >= _MANY_PASSES
    return size >= snapshot.bytes / (50 if is_steady else 4)


def _from_passes(holder: Path, pile: Sequence[Allocation], snapshot: PeakSnapshot) -> Finding:
    passes, path = tensors.rounds(pile), main_path(pile)
    latest = max(pile, key=lambda allocation: allocation.born)
    earlier = [allocation for allocation in pile if allocation.round != latest.round]
    if latest.role is Role.WEIGHTS:  # the models bring their gradients and optimizers along
        trained = snapshot.live(
            [*snapshot.by_role[Role.GRADIENTS], *snapshot.by_role[Role.OPTIMIZER]]
        )
        along = [
            a for a in trained if a.holder and a.holder.is_within(holder) and a.born < latest.born
        ]
        pile, earlier = [*pile, *along], [*earlier, *along]
    size = total(pile)
    message = (
        f"{holder} holds {len(pile):,} tensors from {passes:,} passes, "
        f"{format_size(size)} in all. Each pass adds {format_size(size // passes)}."
    )
    if joined := [a for a in snapshot.around if a.operator in _JOINING and a.size * 2 > size]:
        message += " Joining them takes as much again."
    if more := _gained_between_windows(holder, snapshot):
        message += f" It has another {format_size(more)} from between windows."
    saving = min(snapshot.saving(shrunk([*earlier, *joined], 0)) + more, snapshot.bytes)
    if _is_trainers(latest):
        return Finding(GATHERED_CODE, path, message, _REDUCE_IN_TRAINER, saving)
    if joined:
        return Finding(GATHERED_CODE, path, message, _REDUCE_EACH, saving)
    return Finding(PILE_CODE, path, message, _KEEP_LESS, saving)


def _is_kept_only_by_hook(allocation: Allocation, snapshot: PeakSnapshot) -> bool:
    """Whether a hooked module made it with no graph. A graph would most often save it anyway."""
    module = allocation.place.module
    hooked = (
        module and module.is_within(hooked_module) for hooked_module in snapshot.log.models.hooked
    )
    return not allocation.place.makes_graph and any(hooked)


def ever_longer(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find predictions that are gathered in one tensor, which is concatenated ever longer."""
    made = [a for a in snapshot.around if a.role in tensors.MADE_BY_THE_STEP]
    gathered = list(_lengthened(made))
    if (live := snapshot.live(gathered)) and total(live) >= snapshot.bytes / 4:
        yield Finding(
            GATHERED_CODE,
            main_path(live),
            f"The outputs of all batches are gathered, and take {format_size(total(live))}.",
            _REDUCE_IN_TRAINER if any(map(_is_trainers, live)) else _REDUCE_EACH,
            snapshot.saving(shrunk(gathered, 0)),
        )


def _lengthened(allocations: Sequence[Allocation]) -> Iterator[Allocation]:
    """Each version of a tensor that a line outside any model keeps concatenating batches onto."""
    outside = (a for a in allocations if not (a.place.module or a.place.makes_graph))
    joined = (a for a in outside if a.operator in _JOINING or _is_trainers(a))
    for group in tensors.by_maker(joined):
        largest = max(allocation.size for allocation in group)
        # One line may join predictions and labels in turn.
        large = [allocation for allocation in group if allocation.size * 4 >= largest]
        growing = sum(a.size < b.size and b.born < a.died for a, b in itertools.pairwise(large))
        if growing + 1 >= SEVERAL:
            yield from group


def _is_trainers(allocation: Allocation) -> bool:
    """Whether Hugging Face's `Trainer` made it, or called the model that did."""
    call = allocation.place.model_call
    line = call.site.inner if call else allocation.place.inner
    return bool(line and _TRAINERS_FILE.search(line[0]))


# Leftovers that no container holds


def in_cycles_and_tracebacks(snapshot: PeakSnapshot) -> Iterator[Finding]:
    keepers = snapshot.log.graph_keepers | snapshot.log.keepers
    kept = (a for a in snapshot.around if a.maker in keepers)
    for how, made in tensors.grouped(kept, lambda a: keepers[a.maker].how).items():
        if how not in (Held.BY_CYCLE, Held.BY_TRACEBACK):
            continue
        changes = tensors.freed_in_time(sorted(made, key=lambda allocation: allocation.born))
        if not _matters(left := snapshot.live(changes), snapshot):
            continue
        holder = keepers[max(left, key=lambda allocation: allocation.size).maker]
        amount = f"{format_size(total(left))} from {tensors.rounds(left):,} of the earlier passes"
        if how is Held.BY_CYCLE:
            code, fix = CYCLE_CODE, _how_to_break(left)
            message = f"Only {holder} holds {amount}, until Python's garbage collector runs."
        else:
            code, fix = EXCEPTION_CODE, _KEEP_NO_FRAMES
            message = f"{holder} holds {amount}, in the variables of an exception's traceback."
        yield Finding(code, main_path(left), message, fix, snapshot.saving(changes))


def _how_to_break(left: Sequence[Allocation]) -> str:
    # Torch's own operators have a namespace, and an autograd function goes by its class.
    if own := [a.operator for a in left if a.operator.isidentifier() and not a.event.is_backward]:
        return (
            f"{own[0]}.forward makes part of that, and an output that is kept on ctx is a cycle. "
            "Pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors."
        )
    return _BREAK_THE_CYCLE


def in_graphs(snapshot: PeakSnapshot) -> Iterator[Finding]:
    """Find leftovers that only an autograd graph holds, and that wait for no backward pass."""
    log, backward = snapshot.log, [a.born for a in snapshot.around if a.event.is_backward]
    idle: list[Allocation] = []
    for group in tensors.by_maker(tensors.piled(snapshot.allocations)):
        latest = max(group, key=lambda allocation: allocation.born)
        is_saved = any(a.place.makes_graph or a.role is Role.INPUTS for a in group)
        if is_saved and not (latest.maker in log.keepers or tensors.container_of(group)):
            earlier = (a for a in group if a.round != latest.round and not a.is_the_models)
            idle += (allocation for allocation in earlier if _is_idle(allocation, latest, backward))
    if not any(allocation.place.makes_graph for allocation in idle) or not _matters(idle, snapshot):
        return
    passes, size = tensors.rounds(idle), total(idle)
    if (saving := snapshot.saving(shrunk(idle, 0))) < size / 2:
        return
    line = max(idle, key=lambda allocation: allocation.size).place.line
    subject, fix = "Autograd holds", KEEP_NO_GRAPH
    if holder := next(filter(None, (log.graph_keepers.get(a.maker) for a in idle)), None):
        subject = f"{holder} holds"
    elif any(allocation.event.is_backward for allocation in idle):
        fix = _NO_GRAPH_IN_GRAD
    elif names := [str(carrier.path) for carrier in log.carriers if line in carrier.lines][:2]:
        subject, fix = f"Through {' and '.join(names)}, autograd holds", _CARRY_NO_GRAPH
    message = (
        f"{subject} the graphs of {passes:,} earlier passes, and with them {format_size(size)}. "
        f"Each pass adds {format_size(size // passes)}."
    )
    calls = [a.place.call.root.site.line for a in idle if a.place.call]
    path = path_of(statistics.mode(calls)) if calls else main_path(idle)
    yield Finding(RETAINED_CODE, path, message, fix, saving)


def _is_idle(allocation: Allocation, latest: Allocation, backward: Sequence[float]) -> bool:
    """Whether a saved tensor was not just waiting for a backward pass through all the passes.

    `latest` is its like from the latest pass, and `backward` the positions of backward's work.
    """
    if allocation.end and allocation.end.is_backward:
        return False
    if (call := allocation.place.call) and call.root.end_ns < latest.event.time_ns:
        return (call.root.backward_ns or 0) < latest.event.time_ns
    return bisect.bisect(backward, allocation.born) < bisect.bisect(backward, latest.born)
