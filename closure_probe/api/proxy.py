"""What `portable` returns: it acts as the object, and has a `Sender` pickle that object."""

from __future__ import annotations

import copy
import sys
import types
from typing import Any

import wrapt

from closure_probe.api.sender import Sender
from closure_probe.settings import Settings


class Portable(wrapt.AutoObjectProxy[Any]):
    """Wrapt keeps the attributes that begin with `_self_` on the wrapper, and forwards all else."""

    closure_probe_pickles_others = True  # see `reductions.PICKLES_OTHERS`

    def __new__(cls, obj: object, settings: Settings) -> Any:
        return super().__new__(cls, obj)

    def __init__(self, obj: object, settings: Settings) -> None:
        super().__init__(obj)
        self._self_sender = Sender(obj, settings)
        self._self_methods: dict[str, Portable] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Cloudpickle would take apart whatever passes for a function, and never ask us."""
        is_cloudpickle = "cloudpickle" in sys._getframe(1).f_globals.get("__name__", "")
        return Portable if is_cloudpickle else self.__wrapped__.__class__

    def __getattr__(self, name: str) -> Any:
        """The object's own methods are portable too, as in `pool.map(wrapper.predict, rows)`."""
        value = getattr(self.__wrapped__, name)
        if type(value) is not types.MethodType or value.__self__ is not self.__wrapped__:
            return value
        if name not in self._self_methods or self._self_methods[name].__wrapped__ != value:
            self._self_methods[name] = Portable(value, self._self_sender.settings)
        return self._self_methods[name]

    def __getitem__(self, key: object) -> Any:
        """Only one that is written in Python lets a `for` loop go through a map-style dataset."""
        return self.__wrapped__[key]

    def __reduce_ex__(self, protocol: object = None) -> tuple[Any, ...]:
        return self._self_sender.reduce()

    __reduce__ = __reduce_ex__

    def __copy__(self) -> Portable:
        return Portable(copy.copy(self.__wrapped__), self._self_sender.settings)

    def __deepcopy__(self, memo: dict[int, object]) -> Portable:
        return Portable(copy.deepcopy(self.__wrapped__, memo), self._self_sender.settings)
