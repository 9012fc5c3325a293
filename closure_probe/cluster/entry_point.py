"""A part of Ray that takes users' code, and the handlers that intercept it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from closure_probe.compat import ray_core
from closure_probe.compat.names import Feature
from closure_probe.routes import Route
from closure_probe.worker.detours import Handler

_UNDER_CLIENT = "Ray Client cannot offload it: run the script on the cluster, as a Ray job"


@dataclass(frozen=True, eq=False)
class EntryPoint:
    title: str
    module: str
    """It is hooked once the program has imported this."""
    needs: Sequence[str] = ()
    """The private names without which none of its handlers can work."""
    features: Sequence[Feature] = ()
    """What its handlers can do without. A guard checks these on entry too."""
    handlers: dict[str, Handler] = field(default_factory=dict)
    """By the name of the function that each intercepts."""

    def intercepts(self, *names: str) -> Callable[[Handler], Handler]:
        """A decorator that makes a function the handler for Ray's functions with these names."""

        def register(handler: Handler) -> Handler:
            self.handlers.update(dict.fromkeys(names, handler))
            return handler

        return register


def with_obstacles(route: Route, packing: Feature) -> Route:
    """The `route` of code that Ray exports, with what stops this process from offloading it.

    `packing` is what it takes to hand Ray a pickle of ours there.
    """
    if reason := _UNDER_CLIENT if ray_core.is_client() else packing.why_lost():
        return replace(route, obstacle=reason, can_enclose=False, runtime_env=None)
    return replace(route, obstacle=route.obstacle or ray_core.OFFLOADING.why_lost())
