"""Where Ray Serve takes the user's code. It has no public place to see that."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from closure_probe.compat.classes import is_a
from closure_probe.compat.names import Feature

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
NAMES = (DEPLOY, PICKLING, *CONFIG_NAMES, *UNWRAPPING.names)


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
