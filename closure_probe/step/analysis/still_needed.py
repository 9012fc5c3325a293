"""The gradients and optimizer state that a step had yet to make when it ran out of memory.

An optimizer's need is measured: a copy of it takes two steps on a few tiny weights, on the CPU.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from closure_probe.capture.objects.describers.torch_objects import data_bytes
from closure_probe.capture.objects.members import ATOMS
from closure_probe.compat import torch_profiler
from closure_probe.compat.torch_sessions import Rivals
from closure_probe.usage import Role

_SIDE, _FEW, _MORE = 128, 2, 4


@dataclass
class StillNeeded:
    gradients: int = 0
    state: int = 0
    scratch: int = 0
    """What the optimizer takes briefly while it steps."""
    scratch_in_turn: int = 0
    """The same with `foreach=False`."""


def by_device(owners: Iterable[Any], roles: Iterable[tuple[Any, Role]]) -> dict[str, StillNeeded]:
    """`owners` are modules and optimizers, and `roles` their tensors, each with its role."""
    found: dict[str, StillNeeded] = collections.defaultdict(StillNeeded)
    for tensor, role in {id(tensor): (tensor, role) for tensor, role in roles}.values():
        size, needed = data_bytes(tensor), found[str(tensor.device)]
        if role == Role.WEIGHTS and tensor.requires_grad:
            needed.gradients += size
        elif role == Role.GRADIENTS:
            needed.gradients -= size
        elif role == Role.OPTIMIZER:
            needed.state -= size
    for owner in owners:
        if issubclass(type(owner), sys.modules["torch"].optim.Optimizer):
            for group in vars(owner).get("param_groups", ()):
                with contextlib.suppress(Exception):  # it needs a closure, say, or a GPU
                    _add_group(owner, group, found)
    for needed in found.values():
        needed.gradients, needed.state = max(needed.gradients, 0), max(needed.state, 0)
    return dict(found)


def _add_group(optimizer: Any, group: dict[str, Any], found: dict[str, StillNeeded]) -> None:
    weights = [weight for weight in group["params"] if weight.requires_grad]
    sizes, needed = list(map(data_bytes, weights)), found[str(weights[0].device)]
    options = dict(group)
    if group.get("foreach", False) is None and not group.get("fused"):
        options["foreach"] = not weights[0].is_cpu  # torch's default
    state, scratch = _scaled(optimizer, options, sizes)
    in_turn = _scaled(optimizer, options | {"foreach": False}, sizes)[1]
    needed.state += state
    needed.scratch = max(needed.scratch, scratch)
    needed.scratch_in_turn = max(needed.scratch_in_turn, in_turn)


def _scaled(optimizer: Any, options: dict[str, Any], sizes: list[int]) -> tuple[int, int]:
    """The state and the scratch for weights of those sizes.

    Scratch that grows with the number of weights goes by their total, and the rest by the largest.
    """
    (_, few), (state, more) = (_measured(optimizer, options, count) for count in (_FEW, _MORE))
    for_each = (more - few) / (_MORE - _FEW)
    scratch = for_each * sum(sizes) + (few - _FEW * for_each) * max(sizes)
    return round(state / _MORE * sum(sizes)), round(scratch)


def _measured(optimizer: Any, options: dict[str, Any], count: int) -> tuple[float, float]:
    """The state and the scratch for `count` like weights, in units of one weight.

    The copy has only the optimizer's plain attributes, and its step is called without any hook. So
    it cannot reach the user's objects, nor another process.
    """
    torch, twin = sys.modules["torch"], object.__new__(type(optimizer))
    weights = [torch.ones(_SIDE, _SIDE, device="cpu", requires_grad=True) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    group = {**options, "params": weights, "capturable": False}
    vars(twin).update({name: v for name, v in vars(optimizer).items() if type(v) in {*ATOMS, str}})
    vars(twin).update(
        defaults=dict(optimizer.defaults), param_groups=[group], state=collections.defaultdict(dict)
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        started = torch_profiler.start(is_bare=True)
        try:
            for _ in range(2):
                inspect.unwrap(type(optimizer).step)(twin)
        finally:
            changes = torch_profiler.stop_bare(started, Rivals()).on_cpu
    levels = [0, *itertools.accumulate(size for _, size in changes)]
    return levels[-1] / weights[0].nbytes, (max(levels) - levels[-1]) / weights[0].nbytes
