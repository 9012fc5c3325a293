"""Whether a `BoundedSemaphore` is held. The public way to find out would acquire or release it."""

from __future__ import annotations

from typing import Any

from closure_probe.compat.names import Feature

NAMES = (
    "threading:BoundedSemaphore.release@_value",
    "threading:BoundedSemaphore.release@_initial_value",
)
SEMAPHORES = Feature("rebuild a BoundedSemaphore", NAMES)


def may_be_held(semaphore: Any) -> bool:
    return not SEMAPHORES.works() or bool(semaphore._value < semaphore._initial_value)
