"""How many trials share one GPU."""

from __future__ import annotations

import contextlib
import math
import sys

from closure_probe.sizes import format_size

RESERVE_BYTES = 512 * 2**20
"""Left free for each process's CUDA context and its libraries' workspaces."""


def card_bytes_of(device: str) -> int | None:
    """All the memory of a GPU. None for the CPU, and where torch will not tell."""
    with contextlib.suppress(Exception):
        if device.startswith("cuda"):
            return int(sys.modules["torch"].cuda.get_device_properties(device).total_memory)
    return None


def trials_per_gpu(need_bytes: int, card_bytes: int) -> int:
    return card_bytes // (need_bytes + RESERVE_BYTES)


def advice(need_bytes: int, card_bytes: int) -> str:
    """A sentence on how many trials of that need share the card, and how to ask for that."""
    card = f"a card of {format_size(card_bytes)}"
    reserve = f"With {format_size(RESERVE_BYTES)} in reserve for each process's CUDA context"
    if not (count := trials_per_gpu(need_bytes, card_bytes)):
        return f"{reserve}, the largest does not fit {card}."
    share = math.floor(1000 / count) / 1000
    trials = "one trial fits" if count == 1 else f"{count} trials share"
    return f'{reserve}, {trials} {card}: resources_per_trial={{"gpu": {share:g}}}.'
