"""A small pickle that loads as an offloaded object, in any worker."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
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
    import ray

    ticket = Ticket(*fields)
    plain = _archived(ticket)
    if plain is None:
        try:
            plain, _ = ray.get(pickle.loads(ticket.ref))
        except ray.exceptions.ObjectLostError as error:
            if (plain := _archived(ticket)) is None:  # it may have moved there just now
                raise RuntimeError(ticket.if_gone) from error
    return unpack(plain, ticket.if_no_gpu, store_holders() if ticket.copy_on_write else ())


def unpack(plain: Any, if_no_gpu: str, share_with: Sequence[int] = ()) -> Any:
    """Rebuild the object in a parcel's plain form."""
    parcel = Parcel.from_plain(plain)
    if parcel.gpus and not sys.modules["torch"].cuda.device_count():
        raise RuntimeError(if_no_gpu)
    return parcel.open(share_with)


def _archived(ticket: Ticket) -> Any:
    serial, data = ticket.serial.encode(), read(ticket.archive) or b""
    return pickle.loads(memoryview(data)[len(serial) :]) if data.startswith(serial) else None
