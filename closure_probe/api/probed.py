"""What `probe` returns for a trainable that `pickle` can pickle, such as a bound method.

`pickle` writes a function only as its name, so a wrapping function would not pickle. But
`ray.remote` takes only functions. So this is a `partial` that passes for a function.
"""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

from closure_probe.capture.objects.importable import is_found_by_name
from closure_probe.cluster.forwarders import forwarder

_FUNCTION_PARTS = ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__")


class Probed(functools.partial[Any]):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return Probed if _is_asked_by_cloudpickle() else types.FunctionType

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTION_PARTS:
            raise AttributeError(name)
        return getattr(forwarder(self.func), name)

    def __get__(self, obj: object, cls: object = None) -> Any:
        return self if obj is None else types.MethodType(self, obj)

    def __reduce__(self) -> Any:
        """Load as a plain `partial`, which a worker can do without this package."""
        goes_by_value = self.__module__ == "__main__" and _is_asked_by_cloudpickle()
        if is_found_by_name(self) and not goes_by_value:
            return self.__qualname__
        return functools.partial, (self.func,), (self.func, self.args, self.keywords, vars(self))


def _is_asked_by_cloudpickle() -> bool:
    return "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")
