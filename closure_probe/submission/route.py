"""The routes by which users' code reaches a cluster, and who is asked about it on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from closure_probe.compat import ray_core
from closure_probe.report import Report

LARGEST_MESSAGE = 500 * 10**6
"""Ray registers and exports code in one gRPC message, which is refused from 512 MiB."""

_RAYS_OWN_BYTES = 100_000  # Ray adds about 34 kB of actor machinery to each copy
_UNDER_CLIENT = "Ray Client cannot offload it: run the script on the cluster, as a Ray job"


@dataclass(frozen=True)
class Route:
    subject: str
    largest: int | None = None
    """What Ray accepts on this route, if it has a limit."""
    obstacle: str = ""
    """Why nothing can be offloaded here."""
    is_stored: bool = False
    """Whether Ray itself puts it in the object store."""


def limited(subject: str, copies: int = 1, obstacle: str = "") -> Route:
    """A route on which Ray sets `copies` of the pickle against its limit."""
    accepted = (ray_core.function_size_limit() - _RAYS_OWN_BYTES) // copies
    obstacle = _UNDER_CLIENT if ray_core.is_client() else obstacle
    return Route(subject, max(min(accepted, LARGEST_MESSAGE), 0), obstacle)


class Reviewer(Protocol):
    @property
    def copy_on_write(self) -> bool: ...

    @property
    def trace_memory(self) -> bool: ...

    def pickled_size(self, code: Any) -> int:
        """Measure what is not being submitted yet. Raise if it cannot be pickled."""

    def review(self, code: Any, route: Route, param_space: Any = None) -> Report | None:
        """Raise, warn or pass. Return the report if `code` is to be offloaded."""


FindReviewer = Callable[[Any], Reviewer | None]


tune_runs: dict[object, Sequence[Any]] = {}
"""The trainables of each run in progress. They are reviewed already, wherever they turn up."""


@contextlib.contextmanager
def tune_running(trainables: Sequence[Any]) -> Iterator[None]:
    key = object()
    tune_runs[key] = trainables
    try:
        yield
    finally:
        del tune_runs[key]


def is_rays_own(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] == "ray"
