"""The private state of `threading`'s classes, which have no public way to be read or copied."""

from __future__ import annotations

from typing import Any

NAMES = (
    "threading:Event.is_set@_flag",
    "threading:Condition.__init__@_lock",
    "threading:BoundedSemaphore.release@_value",
    "threading:BoundedSemaphore.release@_initial_value",
)


def event_state(event: Any) -> dict[str, bool]:
    """What makes a new event as set, or as clear, as this one."""
    return {"_flag": event.is_set()}


def lock_of(condition: Any) -> Any:
    return condition._lock


def is_held(bounded_semaphore: Any) -> bool:
    return bool(bounded_semaphore._value < bounded_semaphore._initial_value)
