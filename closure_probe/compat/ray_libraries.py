"""Where Ray Train and RLlib take the user's code. Neither has a public place to see it."""

from __future__ import annotations

import dataclasses
from typing import Any

from closure_probe.compat.names import Feature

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

NAMES = (*TRAIN_NAMES, *TRAIN_V1_NAMES, *TRAIN_V1_PACKING.names, ENVIRONMENT_LOOKUP)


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


def has_remote_runners(config: Any) -> bool:
    """Whether an algorithm sends its environment to other processes. The names go by release."""
    names = ("num_env_runners", "evaluation_num_env_runners")
    if not hasattr(config, names[0]):
        names = ("num_rollout_workers", "evaluation_num_workers")
    return any(getattr(config, name, 0) for name in names)
