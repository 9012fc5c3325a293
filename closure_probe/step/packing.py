"""How many trials share one GPU."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from typing import Any

from closure_probe.sizes import format_size

RESERVE_BYTES = 512 * 2**20
"""Left free for each process's CUDA context and its libraries' workspaces."""
_WASTE, _WASTED_BYTES = 0.1, 48 * 2**20
"""The allocator is taken to reserve and not use a share of the tensors, and a few segments."""
_UNITS = 10_000

Resources = dict[str, Any]
"""What a trial asks for, as `tune.with_resources` takes it."""


def card_bytes_of(device: str) -> int | None:
    """All the memory of a GPU. None for the CPU, and where torch will not tell."""
    with contextlib.suppress(Exception):
        if device.startswith("cuda"):
            return int(sys.modules["torch"].cuda.get_device_properties(device).total_memory)
    return None


def on_card(tensor_bytes: int) -> int:
    """What a process takes of its card, if its tensors need that much."""
    return math.ceil(tensor_bytes * (1 + _WASTE)) + _WASTED_BYTES + RESERVE_BYTES


def room_in(card_bytes: int) -> int:
    """The most that one process's tensors may need on a card."""
    return math.floor((card_bytes - RESERVE_BYTES - _WASTED_BYTES) / (1 + _WASTE))


def trials_per_gpu(tensor_bytes: int, card_bytes: int) -> int:
    return card_bytes // on_card(tensor_bytes)


def share_of(tensor_bytes: int, card_bytes: int) -> float:
    """The share of a card to ask Ray for, or all of it if that is too little."""
    return _as_share(min(-(-on_card(tensor_bytes) * _UNITS // card_bytes), _UNITS))


def _as_share(units: int) -> float:
    """Ray multiplies a share by 10,000 and drops the rest, which can cost a float one unit."""
    share = units / _UNITS
    return share if int(share * _UNITS) == units else math.nextafter(share, 1)


def advice(tensor_bytes: int, card_bytes: int, resources: Resources) -> str:
    """A sentence on how many trials of that need share the card, and how to ask for that."""
    card = f"a card of {format_size(card_bytes)}"
    reserve = (
        f"With {format_size(RESERVE_BYTES)} for each process's CUDA context, and room for waste"
    )
    if not (count := trials_per_gpu(tensor_bytes, card_bytes)):
        return f"{reserve}, the largest does not fit {card}."
    asked = json.dumps({**resources, "gpu": math.floor(1000 / count) / 1000})
    trials = "one trial fits" if count == 1 else f"{count} trials share"
    return f"{reserve}, {trials} {card}: tune.with_resources(trainable, {asked})."
