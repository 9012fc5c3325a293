"""Pass the modules that were sent to a worker on to the work which that worker submits.

A worker may have no guard, and then its nested tasks go through plain Ray. The worker therefore
files its modules in the job's table, and has Ray's pickler put a short fetch in front of any code
that could need them. That fetch gets the modules in the next worker, and does nothing elsewhere.
"""

from __future__ import annotations

import contextlib
import pkgutil
import types
from typing import Any

from closure_probe.compat.ray_archive import address_for, is_worker, load_once, write
from closure_probe.shipping import Deferred, after, shipped
from closure_probe.worker.importer import IMPORTER, add_modules


class _Relay:
    def __init__(self) -> None:
        self._fetch: Deferred | None = None
        self._packages: set[str] = set()
        self._is_installed = False

    def renew(self, cloudpickle: Any) -> None:
        """File all that this process has been sent so far."""
        if not self._is_installed:
            plainly, self._is_installed = cloudpickle.Pickler.reducer_override, True
            cloudpickle.Pickler.reducer_override = lambda pickler, obj: self._relayed(
                obj, plainly(pickler, obj)
            )
        self._fetch = None
        modules = Deferred(add_modules, IMPORTER.sent_at, IMPORTER.sources, IMPORTER.data)
        address = address_for(f"modules {IMPORTER.digest}")
        write(address, cloudpickle.dumps((modules, Deferred(start_relay))))
        self._packages = {name.partition(".")[0] for name in IMPORTER.sources}
        self._fetch = Deferred(load_once, address, max(IMPORTER.sent_at.values()))

    def _relayed(self, obj: Any, reduction: Any) -> Any:
        """The `reduction` that Ray's pickler has for `obj`, with the fetch where it is needed."""
        cls, fetch = type(obj), self._fetch
        is_module, is_function = cls is types.ModuleType, cls is types.FunctionType
        if fetch is None or not (is_module or is_function or issubclass(cls, type)):
            return reduction
        if reduction is not NotImplemented:  # it travels by value, and may import anything
            return (after(fetch, reduction[0]), *reduction[1:]) if is_function else reduction
        module = obj.__name__ if is_module else str(obj.__module__)
        if module.partition(".")[0] not in self._packages:
            return reduction
        name = f"{module}:{'' if is_module else obj.__qualname__}"
        return pkgutil.resolve_name, (after(fetch, name),)


_RELAY = _Relay()


@shipped
def start_relay() -> None:
    """Relay what this process has been sent, if another worker could lack it."""
    import ray

    with contextlib.suppress(Exception):  # the work that is being loaded does not depend on this
        if is_worker() and (IMPORTER.lacking or len(ray.nodes()) > 1):
            _RELAY.renew(ray.cloudpickle)
