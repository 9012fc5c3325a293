"""A ticket is a small pickle that loads as a packed object, in any worker. This fetches one."""

from __future__ import annotations

import contextlib
import functools
import pickle
from typing import Any

from closure_probe.compat.ray_archive import Address, read
from closure_probe.shipping import shipped

_TRIES = 3


@shipped
def redeem(ref: bytes, archive: Address, serial: bytes, if_gone: str) -> Any:
    """Fetch a parcel from the object store or its archive, and rebuild the object.

    Args:
        ref: The pickled reference to the parcel. Unlike a reference, it keeps nothing stored.
        archive: Where a copy goes before the parcel leaves the store, if plain Ray had kept one.
        serial: What that copy begins with, since a later parcel may take its place.
        if_gone: The error's message if the parcel is in neither place.
    """
    import ray

    try:
        parcel = _archived(archive, serial) or _fetched(ref)
    except ray.exceptions.ObjectFetchTimedOutError:
        raise
    except ray.exceptions.ObjectLostError as error:
        if (parcel := _archived(archive, serial)) is None:  # it may have moved there just now
            raise RuntimeError(if_gone) from error
    return parcel()


def _archived(archive: Address, serial: bytes) -> Any:
    data = read(archive) or b""
    return pickle.loads(memoryview(data)[len(serial) :]) if data.startswith(serial) else None


def _fetched(ref: bytes) -> Any:
    import ray

    for _ in range(_TRIES - 1):
        with contextlib.suppress(ray.exceptions.ObjectFetchTimedOutError):
            return ray.get(pickle.loads(ref))
    return ray.get(pickle.loads(ref))


@shipped
def load_task(ticket: bytes) -> Any:
    """Load a task's function. If that fails, return a function that tries again at each call.

    Ray would keep the error, and raise it for every later task on this worker.
    """
    with contextlib.suppress(Exception):
        return pickle.loads(ticket)
    load = functools.cache(functools.partial(pickle.loads, ticket))
    return lambda *args, **kwargs: load()(*args, **kwargs)
