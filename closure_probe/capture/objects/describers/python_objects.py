"""Python's own types."""

from __future__ import annotations

import collections
import functools
from typing import Any

from closure_probe.capture.objects.describers.description import Describer, Description
from closure_probe.display import counted


def _always(description: Description) -> Describer:
    return lambda _obj: description


def _sized(base: Any, kind: str, noun: str) -> Describer:
    @functools.lru_cache(maxsize=1024)
    def of_length(length: int) -> Description:
        return Description(kind, counted(length, noun))

    return lambda obj: of_length(base.__len__(obj))


DESCRIBERS: dict[str, Describer] = {
    "builtins.object": _always(Description("object")),
    "builtins.type": _always(Description("class")),
    "builtins.dict": _sized(dict, "container", "item"),
    "builtins.list": _sized(list, "container", "item"),
    "builtins.tuple": _sized(tuple, "container", "item"),
    "builtins.set": _sized(set, "container", "item"),
    "builtins.frozenset": _sized(frozenset, "container", "item"),
    "builtins.str": _sized(str, "text", "character"),
    "builtins.bytes": _always(Description("bytes")),
    "builtins.bytearray": _always(Description("bytes")),
    "collections.deque": _sized(collections.deque, "container", "item"),
    "functools.partial": _always(Description("function")),
    "types.FunctionType": _always(Description("function")),
    "types.MethodType": _always(Description("function")),
    "types.BuiltinFunctionType": _always(Description("function")),
    "types.ModuleType": _always(Description("import")),
}
