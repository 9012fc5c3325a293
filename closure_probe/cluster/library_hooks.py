"""Ray Train, Data and Serve. Their code is measured, and never moved.

Each entry point is one function here, which picks the user's code from the arguments of Ray's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.compat import ray_core, ray_libraries
from closure_probe.report.wording import remedy
from closure_probe.submission.decision import decide
from closure_probe.submission.route import Route
from closure_probe.tree import Wording

Picker = Callable[..., Any]

LIBRARIES: list[EntryPoint] = []


def _measured(
    title: str, module: str, functions: Sequence[str], route: Route, needs: Sequence[str] = ()
) -> Callable[[Picker], Picker]:
    """A decorator that has each call of `functions` decide on the code that a picker finds."""

    def register(pick: Picker) -> Picker:
        LIBRARIES.append(entry_point := EntryPoint(title, module, needs))

        @entry_point.intercepts(*functions)
        def handler(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            code = pick(*args, **kwargs)
            if callable(code) and not ray_core.is_rays_own(code):
                decide(code, route)
            return original(*args, **kwargs)

        return pick

    return register


def _route(subject: str, context: str, obstacle: str = "") -> Route:
    """A route without a limit. Unless there is an obstacle, Ray stores the code itself."""
    return Route(subject, Wording(context, remedy(subject)), None, obstacle, not obstacle)


_TRAINING_LOOP = _route("training loop", "Ray Train sets no limit, and each worker loads a copy.")


@_measured(
    "Train",
    "ray.train.v2.api.data_parallel_trainer",
    [ray_libraries.TRAIN_FIT],
    _TRAINING_LOOP,
    ray_libraries.TRAIN_NAMES,
)
@_measured(
    "Train V1",
    "ray.train.data_parallel_trainer",
    [ray_libraries.TRAIN_V1_FIT],
    _TRAINING_LOOP,
    ray_libraries.TRAIN_V1_NAMES,
)
def _train(self: Any) -> Any:
    return ray_libraries.training_loop(self)


@_measured(
    "Data",
    "ray.data",
    [f"ray.data.dataset:Dataset.{name}" for name in ("map_batches", "map", "flat_map", "filter")],
    _route("map function", "Ray Data sets no limit, and each worker loads a copy."),
)
def _data(self: Any, fn: Any = None, *args: Any, **options: Any) -> Any:
    return fn


@_measured(
    "Serve",
    "ray.serve",
    [ray_libraries.SERVE_DEPLOY],
    _route(
        "deployment",
        "Ray Serve sets no limit, and its controller and each replica hold a copy.",
        obstacle="A deployment outlives this process, and so would lose offloaded data",
    ),
    ray_libraries.SERVE_NAMES,
)
def _serve(name: str, replica_config: Any, *args: Any, **options: Any) -> Any:
    return ray_libraries.deployed_code(replica_config)
