"""Progress bars."""

from __future__ import annotations

import functools
import sys
from typing import Any

from closure_probe.repair.deferred import Deferred
from closure_probe.repair.rebuilders.python_objects import Rebuilder

_WIDGETS = ("container", "disp", "displayed")


def rebuild_bar(bar: Any) -> tuple[Any, ...] | None:
    """The same bar at the same count, drawn on the worker's standard error."""
    state, cls = vars(bar).copy(), type(bar)
    if "fp" not in state:
        return None  # it was made disabled
    plain = sys.modules["tqdm.std"].tqdm
    if "container" in state:  # a notebook's
        cls, state = plain, {k: v for k, v in state.items() if k not in _WIDGETS}
        state.update(gui=False, ncols=None)
    stream = Deferred(getattr, sys, "stderr")
    state.update(fp=stream, sp=Deferred(plain.status_printer, stream))
    state.update(last_print_t=state["start_t"] - 0.001)  # not drawn yet, so unused it stays silent
    if state["dynamic_miniters"]:
        state.update(miniters=0)  # and its first update is drawn
    return functools.partial(cls.__new__), (cls,), state


REBUILDERS: dict[str, Rebuilder] = {"tqdm.std.tqdm": rebuild_bar}
