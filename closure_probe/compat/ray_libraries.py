"""Where Ray Train, RLlib and Serve take the user's code. None has a public place to see it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from closure_probe.compat.names import Feature, is_a

# Train and RLlib

TRAIN_FIT = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer.fit"
TRAIN_NAMES = (f"{TRAIN_FIT.removesuffix('fit')}__init__@train_loop_per_worker",)

TRAIN_V1_FIT = "ray.train.base_trainer:BaseTrainer.fit"
TRAIN_V1_NAMES = (
    "ray.train.data_parallel_trainer:DataParallelTrainer.__init__@_train_loop_per_worker",
    "ray.train.data_parallel_trainer:DataParallelTrainer.__init__@_train_loop_config",
)
TRAIN_V1_PACKING = Feature(
    "repair training loops, or apply leave= to them",
    ("ray.train.base_trainer:BaseTrainer.__new__@_param_dict",),
)

_LOOP_AND_CONFIG = ("train_loop_per_worker", "train_loop_config")

ENVIRONMENT_LOOKUP = "ray.rllib.algorithms.algorithm:Algorithm._get_env_id_and_creator"
"""Every algorithm calls this as it is built, before it starts any worker."""


def training_loop(trainer: Any) -> tuple[Any, Any]:
    """The loop and its config, of a trainer of either version. Each is None if it has none."""
    own = vars(trainer)
    loop, config = (own.get(name, own.get(f"_{name}")) for name in _LOOP_AND_CONFIG)
    return loop, config


def with_training_loop(trainer: Any, loop: Any, config: Any) -> Any:
    """A copy of `trainer` with another loop and config, in all the places where it keeps them."""
    twin = object.__new__(type(trainer))
    own = vars(twin)
    own.update(vars(trainer))
    given = dict(zip(_LOOP_AND_CONFIG, (loop, config), strict=True))
    own.update({key: v for name, v in given.items() for key in (name, f"_{name}") if key in own})
    if "train_run_context" in own:
        twin.train_run_context = dataclasses.replace(
            own["train_run_context"], train_loop_config=config
        )
    if "_param_dict" in own:
        twin._param_dict = {name: given.get(name, v) for name, v in own["_param_dict"].items()}
    return twin


def most_workers(scaling: Any) -> int:
    """An elastic run has a range of counts, and a trainer with no scaling has one worker."""
    count = getattr(scaling, "num_workers", None) or 1
    return int(max(count) if isinstance(count, tuple) else count)


def has_remote_runners(config: Any) -> bool:
    """Whether an algorithm sends its environment to other processes. The names go by release."""
    names = ("num_env_runners", "evaluation_num_env_runners")
    if not hasattr(config, names[0]):
        names = ("num_rollout_workers", "evaluation_num_workers")
    return any(getattr(config, name, 0) for name in names)


# Serve

DEPLOY = "ray.serve._private.deploy_utils:get_deploy_args"
"""Every way to deploy ends here, once for each deployment of an application."""
PICKLING = "ray.serve._private.config:ReplicaConfig.create"
"""Serve pickles a deployment here: at its decorator, and at each `.options()` and `.bind()`."""
_PICKLES = ("serialized_deployment_def", "serialized_init_args", "serialized_init_kwargs")
CONFIG_NAMES = tuple(
    f"ray.serve._private.config:ReplicaConfig.{name}"
    for name in ("deployment_def", "init_args", "init_kwargs")
) + tuple(f"ray.serve._private.config:ReplicaConfig.__init__@{name}" for name in _PICKLES)
UNWRAPPING = Feature(
    "look into a bound deployment",
    ("ray.serve.deployment:Application.__init__@_bound_deployment",),
)
NAMES = (
    *(*TRAIN_NAMES, *TRAIN_V1_NAMES, *TRAIN_V1_PACKING.names, ENVIRONMENT_LOOKUP),
    *(DEPLOY, PICKLING, *CONFIG_NAMES, *UNWRAPPING.names),
)


def is_application(obj: object) -> bool:
    """Whether `obj` is what `.bind()` returns."""
    return is_a(obj, "ray.serve.deployment.Application")


def code_of(obj: Any) -> Any:
    """The code of a deployment or an application, with its arguments. None for anything else."""
    if is_application(obj) and UNWRAPPING.works():
        obj = obj._bound_deployment
    if is_a(obj, "ray.serve.deployment.Deployment"):
        return bound(obj.func_or_class, obj.init_args, obj.init_kwargs)
    return None


def deployed_code(replica_config: Any) -> Any:
    return bound(
        replica_config.deployment_def, replica_config.init_args, replica_config.init_kwargs
    )


def pickled_size(replica_config: Any) -> int:
    """The length of the pickles that Serve has made of a deployment and its arguments."""
    return sum(len(getattr(replica_config, name) or b"") for name in _PICKLES)


def bound(code: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Any:
    if callable(code) and (args or kwargs):
        return functools.partial(code, *args or (), **kwargs or {})
    return code
