"""Pass the modules that were sent to a worker on to the work which that worker submits.

A worker has no guard, so its nested tasks go through plain Ray. The worker therefore files its
modules in the job's table, and has Ray's pickler put a few hundred bytes in front of any code that
could need them. Those bytes fetch the modules in the next worker, and do nothing anywhere else.
"""

from __future__ import annotations

import contextlib
import pkgutil
import sys
import types
from typing import Any

from closure_probe.compat.ray_archive import LOAD_ONCE, address_for, write
from closure_probe.compat.ray_core import is_worker
from closure_probe.repair.deferred import Deferred, after


def start() -> None:
    """Relay what this process has been sent, if another worker could lack it."""
    import ray

    importer, pickler = vars(sys)["closure_probe_importer"], ray.cloudpickle.Pickler
    with contextlib.suppress(Exception):  # the work that is being loaded does not depend on this
        if not is_worker() or not (importer.lacking or len(ray.nodes()) > 1):
            return
        if not hasattr(pickler, "closure_probe_relay"):
            pickler.reducer_override = _relaying(pickler.reducer_override)
        pickler.closure_probe_relay = None
        address = address_for(f"modules {importer.digest}")
        write(address, ray.cloudpickle.dumps((importer, Deferred(start))))
        fetch = Deferred(
            exec, LOAD_ONCE, {"address": address, "version": max(importer.sent_at.values())}
        )
        pickler.closure_probe_relay = fetch, {name.partition(".")[0] for name in importer.sources}


def _relaying(plainly: Any) -> Any:
    def reducer_override(pickler: Any, obj: Any) -> Any:
        reduction, cls = plainly(pickler, obj), type(obj)
        is_module = cls is types.ModuleType
        if not (is_module or cls is types.FunctionType or issubclass(cls, type)):
            return reduction
        fetch, packages = pickler.closure_probe_relay or (None, ())
        if reduction is not NotImplemented:  # it travels by value, and may import anything
            is_relayed = fetch and cls is types.FunctionType
            return (after(fetch, reduction[0]), *reduction[1:]) if is_relayed else reduction
        module = obj.__name__ if is_module else str(obj.__module__)
        if module.partition(".")[0] not in packages:
            return reduction
        name = f"{module}:{'' if is_module else obj.__qualname__}"
        return pkgutil.resolve_name, (after(fetch, name),)

    return reducer_override
