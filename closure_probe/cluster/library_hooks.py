"""Ray Train, Data and Serve. Their code is measured, and never moved."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from closure_probe.cluster.detours import Handler
from closure_probe.submission.route import FindReviewer, Route, is_rays_own

_TRAINING_LOOP = Route("training loop", is_stored=True)
_MAP_FUNCTION = Route("map function", is_stored=True)
_DEPLOYMENT = Route(
    "deployment", obstacle="A deployment outlives this process, and so would lose offloaded data"
)


def train(find: FindReviewer) -> dict[str, Handler]:
    fit = _reviewing(find, _TRAINING_LOOP, lambda self: self.train_loop_per_worker)
    return {"ray.train.v2.api.data_parallel_trainer:DataParallelTrainer.fit": fit}


def train_v1(find: FindReviewer) -> dict[str, Handler]:
    fit = _reviewing(find, _TRAINING_LOOP, lambda self: vars(self).get("_train_loop_per_worker"))
    return {"ray.train.base_trainer:BaseTrainer.fit": fit}


def data(find: FindReviewer) -> dict[str, Handler]:
    handler = _reviewing(find, _MAP_FUNCTION, lambda self, fn=None, *args, **options: fn)
    methods = ("map_batches", "map", "flat_map", "filter")
    return {f"ray.data.dataset:Dataset.{method}": handler for method in methods}


def serve(find: FindReviewer) -> dict[str, Handler]:
    def with_arguments(name: str, replica_config: Any, *args: Any, **options: Any) -> Any:
        code = replica_config.deployment_def
        bound, keywords = replica_config.init_args, replica_config.init_kwargs
        if callable(code) and (bound or keywords):
            return functools.partial(code, *bound, **keywords)
        return code

    # Every way to deploy ends here, once for each deployment of an application.
    name = "ray.serve._private.deploy_utils:get_deploy_args"
    return {name: _reviewing(find, _DEPLOYMENT, with_arguments)}


def _reviewing(find: FindReviewer, route: Route, code_in: Callable[..., Any]) -> Handler:
    """`code_in` picks the user's code from the arguments of the intercepted call."""

    def handler(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        code = code_in(*args, **kwargs)
        if callable(code) and not is_rays_own(code) and (reviewer := find(code)):
            reviewer.review(code, route)
        return original(*args, **kwargs)

    return handler
