"""Open a guard in a trial, at the moment when the trial first submits work of its own.

Most trials submit none, and a worker may lack this package. So until then, each of Ray's entry
points has only a tripwire. The first one that is called removes them all, and opens the guard.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from typing import Any

from closure_probe.compat.names import resolve
from closure_probe.shipping import shipped
from closure_probe.worker.detours import intercepted, is_interceptable, on_import

_PACKAGE = "closure_probe"
_kept: list[contextlib.ExitStack] = []  # collecting the tripwires would remove them


@shipped
def follow(settings: dict[str, Any], entry_points: dict[str, list[str]]) -> None:
    """`entry_points` has the names of the functions that submit work, by the module to wait for."""
    tripwires, lock = contextlib.ExitStack(), threading.RLock()

    def open_guard() -> None:
        with lock:
            tripwires.close()
        with contextlib.suppress(ImportError, AttributeError, TypeError):  # missing here, or older
            importlib.import_module(f"{_PACKAGE}.cluster.hooks").guard_this_worker(settings)

    def trip(function: Any, _original: Any, /, *args: Any, **kwargs: Any) -> Any:
        open_guard()
        return function(*args, **kwargs)

    def set_tripwires(module: str) -> None:
        if module == _PACKAGE:  # the trial may open its own guard, whose hooks must come after ours
            open_guard()
        for name in entry_points.get(module, ()):
            with contextlib.suppress(ImportError, AttributeError):  # the driver has warned of it
                if is_interceptable(function := inspect.unwrap(resolve(name))):
                    tripwires.enter_context(
                        intercepted(function, functools.partial(trip, function))
                    )

    if sys.modules.get(_PACKAGE):
        open_guard()
    else:
        tripwires.enter_context(on_import([*entry_points, _PACKAGE], set_tripwires))
        _kept.append(tripwires)
