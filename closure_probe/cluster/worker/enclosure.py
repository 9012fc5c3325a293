"""A parcel that travels inside an object which Ray stores, and so lasts exactly as long."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any


@functools.cache
def enclosure_class() -> Callable[..., Callable[[], Any]]:
    class Enclosure:
        """Calling it rebuilds the packed object.

        Its blobs are pickled out of band, so Ray puts them in the store where a worker can map
        them. Ray's libraries may load it and pickle it again on its way, and it stays packed.
        """

        def __init__(self, unpack: bytes, plain: tuple[Any, ...], refs: list[Any]) -> None:
            """`refs` are the `ObjectRef`s inside the parcel, which Ray has to see to keep them."""
            self.unpack, self.plain, self.refs = unpack, plain, refs

        def __call__(self) -> Any:
            return pickle.loads(self.unpack)(self.plain)

        def __deepcopy__(self, memo: Any) -> Any:
            return self

        def __reduce__(self) -> tuple[Any, ...]:
            buffers, *rest = self.plain
            return type(self), (
                self.unpack,
                ([*map(pickle.PickleBuffer, buffers)], *rest),
                self.refs,
            )

    return Enclosure
