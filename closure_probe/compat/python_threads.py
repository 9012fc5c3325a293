"""Whether a semaphore is held. The public way to find out would acquire or release it."""

from __future__ import annotations

from typing import Any

from closure_probe.compat.names import Feature

NAMES = (
    "threading:BoundedSemaphore.release@_value",
    "threading:BoundedSemaphore.release@_initial_value",
)
SEMAPHORES = Feature("tell whether a semaphore is held", NAMES)


def may_be_held(semaphore: Any) -> bool:
    return not SEMAPHORES.works() or bool(semaphore._value < semaphore._initial_value)


def is_at_zero(semaphore: Any) -> bool:
    return SEMAPHORES.works() and not semaphore._value
