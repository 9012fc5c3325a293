"""A small pickle that loads as an offloaded object, in any worker."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any, NamedTuple

from closure_probe.compat.ray_archive import Address, read
from closure_probe.compat.ray_core import store_holders
from closure_probe.transport.worker.parcel import Parcel


class Ticket(NamedTuple):
    ref: bytes
    """The pickled reference to the payload. Unlike a reference, it keeps nothing stored."""
    archive: Address
    """Where a copy of the payload goes before it leaves the store, if plain Ray had kept one."""
    serial: str
    """What the copy is filed under, since a later payload may take its place."""
    copy_on_write: bool
    if_gone: str
    if_no_gpu: str

    def __reduce__(self) -> tuple[Any, ...]:
        return redeem, tuple(self)


def redeem(*fields: Any) -> Any:
    """Fetch the payload for a ticket's fields, and rebuild the object."""
    ticket = Ticket(*fields)
    plain = _archived(ticket) or _fetched(ticket)
    return unpack(plain, ticket.if_no_gpu, maps=ticket.copy_on_write)


def _fetched(ticket: Ticket, tries_left: int = 2) -> Any:
    import ray

    try:
        return ray.get(pickle.loads(ticket.ref))
    except ray.exceptions.ObjectFetchTimedOutError:
        if not tries_left:
            raise
        return _fetched(ticket, tries_left - 1)
    except ray.exceptions.ObjectLostError as error:
        if (plain := _archived(ticket)) is None:  # it may have moved there just now
            raise RuntimeError(ticket.if_gone) from error
        return plain


def load_task(pickled: bytes) -> Any:
    """Load a task's function. If that fails, return a function that tries again at each call.

    Ray would keep the error, and raise it for every later task on this worker.
    """
    with contextlib.suppress(Exception):
        return pickle.loads(pickled)
    loaded: list[Any] = []

    def load_and_call(*args: Any, **kwargs: Any) -> Any:
        if not loaded:
            loaded.append(pickle.loads(pickled))
        return loaded[0](*args, **kwargs)

    return load_and_call


def unpack(plain: Any, if_no_gpu: str, maps: bool = False) -> Any:
    """Rebuild the object in a parcel's plain form. With `maps`, it shares the parcel's memory."""
    parcel = Parcel.from_plain(plain)
    if parcel.gpus and not sys.modules["torch"].cuda.device_count():
        raise RuntimeError(if_no_gpu)
    return parcel.open(store_holders() if maps else ())


def _archived(ticket: Ticket) -> Any:
    serial, data = ticket.serial.encode(), read(ticket.archive) or b""
    return pickle.loads(memoryview(data)[len(serial) :]) if data.startswith(serial) else None
