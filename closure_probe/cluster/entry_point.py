"""A part of Ray that takes users' code, and the handlers that intercept it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from closure_probe.cluster.detours import Handler
from closure_probe.compat import ray_archive, ray_core
from closure_probe.compat.names import Feature
from closure_probe.submission.route import Limit, Route
from closure_probe.tree import Wording

LARGEST_MESSAGE = 500 * 10**6
"""Ray registers and exports code in one gRPC message, which is refused from 512 MiB."""

GRPC_LIMIT = 2**29
_RAYS_OWN_BYTES = 100_000  # Ray adds about 34 kB of actor machinery to each copy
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


def exported_route(
    subject: str,
    wording: Wording,
    packing: Feature,
    copies: int = 1,
    obstacle: str = "",
    runtime_env: Any = None,
) -> Route:
    """The route of code that Ray exports to its table of functions, where its size limit applies.

    Args:
        packing: What it takes to hand Ray a pickle of ours there.
        copies: How many times Ray counts the code against that limit.
    """
    refused = min(ray_core.function_size_limit(), GRPC_LIMIT)
    safe = min((ray_core.function_size_limit() - _RAYS_OWN_BYTES) // copies, LARGEST_MESSAGE)
    limit = Limit(max(safe, 0), refused)
    if reason := _UNDER_CLIENT if ray_core.is_client() else packing.why_lost():
        return Route(subject, wording, limit, reason, can_enclose=False)
    obstacle = obstacle or ray_archive.OFFLOADING.why_lost()
    return Route(subject, wording, limit, obstacle, runtime_env=runtime_env)
