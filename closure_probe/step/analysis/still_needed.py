"""The gradients and optimizer state that a step had yet to make when it ran out of memory."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from closure_probe.capture.objects.describers.torch_objects import data_bytes
from closure_probe.usage import Role

_SIGNS = {"Adam": 2, "Adadelta": 2, "Rprop": 2, "Lamb": 2, "RMSprop": 1, "Adagrad": 1, "Lion": 1}
"""How many values an optimizer keeps for each weight, by a part of its name."""


@dataclass
class StillNeeded:
    gradients: int = 0
    state: int = 0
    scratch: int = 0
    """What the optimizer takes briefly while it steps."""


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
                _add_state(type(owner).__name__, group, found)
    for needed in found.values():
        needed.gradients, needed.state = max(needed.gradients, 0), max(needed.state, 0)
    return dict(found)


def _add_state(name: str, group: dict[str, Any], found: dict[str, StillNeeded]) -> None:
    values = next(
        (n for sign, n in _SIGNS.items() if sign in name), int(bool(group.get("momentum")))
    )
    for weight in (parameter for parameter in group["params"] if parameter.requires_grad):
        size, needed = data_bytes(weight), found[str(weight.device)]
        needed.state += values * size
        if values < 2 or group.get("fused"):
            continue
        is_all_at_once = group.get("foreach") or (
            group.get("foreach") is None and not weight.is_cpu
        )
        needed.scratch = needed.scratch + size if is_all_at_once else max(needed.scratch, 2 * size)
