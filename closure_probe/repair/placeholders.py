"""What a pickle has in place of an object that is left behind."""

from __future__ import annotations

import functools

from closure_probe.capture.objects.pickling import is_open_file, works_only_here
from closure_probe.paths import Path
from closure_probe.shipping import Deferred, shipped
from closure_probe.worker.placeholder import LeftBehind

_WHY = "cannot be used in a worker: closure_probe left it behind, because {}. {}."
_CREATE_IT = "Create it inside the code that runs there, and assign it before this use"
_KEEP_IT = "Take it out of leave=, or create it in the worker, and assign it before this use"
_OPEN_IT = (
    "Keep its file's name, and open it in the worker when it is first needed. Or tell "
    "closure_probe.register_repair how to open it there"
)
_USE_IT_HERE = "Use it in the process that made it, and send only its results"

BY_REQUEST, UNPICKLABLE = "leave= names it", "it cannot be pickled"

_why = functools.lru_cache(_WHY.format)  # pickle writes one text only once


def placeholder(path: Path, obj: object, reason: str) -> Deferred:
    """Loads as an object whose every use raises an error about `obj` at `path`."""
    if works_only_here(obj):
        remedy = _USE_IT_HERE
    elif reason == BY_REQUEST:
        remedy = _KEEP_IT
    else:
        remedy = _OPEN_IT if is_open_file(obj) else _CREATE_IT
    return Deferred(shipped(LeftBehind), f"{path} ({type(obj).__name__})", _why(reason, remedy))
