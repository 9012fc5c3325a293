"""Where Ray Train and Serve take the user's code. Neither has a public place to see it."""

from __future__ import annotations

import functools
from typing import Any

TRAIN_FIT = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer.fit"
TRAIN_NAMES = (f"{TRAIN_FIT.removesuffix('fit')}__init__@train_loop_per_worker",)

TRAIN_V1_FIT = "ray.train.base_trainer:BaseTrainer.fit"
TRAIN_V1_NAMES = (
    "ray.train.data_parallel_trainer:DataParallelTrainer.__init__@_train_loop_per_worker",
)

SERVE_DEPLOY = "ray.serve._private.deploy_utils:get_deploy_args"
"""Every way to deploy ends here, once for each deployment of an application."""
SERVE_NAMES = tuple(
    f"ray.serve._private.config:ReplicaConfig.{name}"
    for name in ("deployment_def", "init_args", "init_kwargs")
)

NAMES = (TRAIN_FIT, *TRAIN_NAMES, TRAIN_V1_FIT, *TRAIN_V1_NAMES, SERVE_DEPLOY, *SERVE_NAMES)


def training_loop(trainer: Any) -> Any:
    """The `train_loop_per_worker` of a trainer of either version, or None if it has none."""
    return vars(trainer).get("train_loop_per_worker", vars(trainer).get("_train_loop_per_worker"))


def deployed_code(replica_config: Any) -> Any:
    """A deployment's function or class, with the arguments that were bound to it."""
    code = replica_config.deployment_def
    bound, keywords = replica_config.init_args, replica_config.init_kwargs
    if callable(code) and (bound or keywords):
        return functools.partial(code, *bound, **keywords)
    return code
