"""The ways by which users' code reaches other processes, and what is true of each.

Measuring, advice and decisions all read this one table. A hook in `cluster` takes a route from it,
and adds what it knows of one submission, such as an obstacle to offloading.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from closure_probe.compat import ray_core, ray_libraries, ray_remote
from closure_probe.compat.picklers import is_ray_in_use

Pickler = Literal["ray", "pickle", "multiprocessing"]


class Limit(NamedTuple):
    """How large a pickle Ray takes. Between the two sizes, it depends on what else is sent."""

    safe_bytes: int
    """It takes this much in every run, and so this caps the budget."""
    refused_bytes: int
    """It never takes this much."""


ONE_MESSAGE = Limit(500 * 10**6, 2**29)
"""Ray registers and exports code in one gRPC message, which is refused from 512 MiB."""

_RAYS_OWN_BYTES = 100_000  # Ray adds about 34 kB of actor machinery to each copy


@dataclass(frozen=True)
class Route:
    subject: str
    """What users call the thing that is sent: "trainable", "task", "map function"..."""
    context: str
    """One sentence under a report's headline. `{limit}` in it stands for Ray's limit."""
    runs_in: str | None = None
    """What users call the code that gets it, if that is not the `subject` itself."""
    has_constructor: bool = False
    """Whether a class that is sent has its constructor called in the worker."""
    place: str | None = None
    """Where the user can make things in the worker, if not inside that code or its constructor."""
    hand_over: str | None = None
    """Another way to give it heavy data, in words that follow "or"."""
    argument: str = "functools.partial"
    """What gives it a value as an argument."""
    gpu_request: str = "give the worker a GPU"

    is_data: bool = False
    """Whether it is a value that goes apart from any code. No budget applies to that."""
    copies: int = 0
    """How many times Ray counts it against its limit on functions."""
    is_one_message: bool = False
    is_stored: bool = False
    """Whether Ray puts it in the object store itself, which leaves nothing to move."""
    maps: bool = False
    """Whether workers map what is offloaded, and do not take a copy.

    A worker keeps a task's function for good, so a mapping would keep that stored.
    """
    obstacle: str | None = None
    """Why nothing can be offloaded here, as a sentence without its full stop."""
    can_enclose: bool = True
    """Whether Ray can be handed a pickle of ours here, which `repair` and `leave` need."""
    outlives_process: bool = False
    """Whether workers may load it after this process has ended."""
    is_rays: bool = True
    is_nested: bool = False
    """Whether our pickle goes inside that of any other pickler, as `portable`'s does."""
    pickler: Pickler = "ray"
    runtime_env: Any = None
    """That of this one submission, on top of the job's."""

    @property
    def code(self) -> str:
        return self.runs_in or self.subject

    @property
    def limit(self) -> Limit | None:
        if not self.copies:
            return ONE_MESSAGE if self.is_one_message else None
        allowed = ray_core.function_size_limit()
        safe = min((allowed - _RAYS_OWN_BYTES) // self.copies, ONE_MESSAGE.safe_bytes)
        return Limit(max(safe, 0), min(allowed, ONE_MESSAGE.refused_bytes))

    @property
    def can_offload(self) -> bool:
        return bool(self.copies) and not self.obstacle

    def accepts(self, size: int) -> bool:
        """Whether plain Ray may take a pickle of `size` bytes."""
        return self.limit is None or size < self.limit.refused_bytes


_BY_REFERENCE = "capture only ref = ray.put(data), and call ray.get(ref) there"

TRAINABLE = Route(
    "trainable",
    "Ray's limit is {limit}, or half of that with two or more trials, "
    "as Ray sends the trainable twice.",
    hand_over="pass it through tune.with_parameters and stop capturing it",
    argument="tune.with_parameters",
    gpu_request="give the trials a GPU with tune.with_resources(trainable, {'gpu': 1})",
    copies=2,  # from its second trial on, an experiment's actor holds the trainable twice
    maps=True,
)
PARAMETER = Route(
    "parameter",
    "This is a value that it was given through tune.with_parameters.",
    runs_in="trainable",
    gpu_request=TRAINABLE.gpu_request,
    is_data=True,
    is_stored=True,
)
CONFIG_VALUE = Route(
    "config value",
    "This is one value in its param_space.",
    runs_in="trainable",
    gpu_request=TRAINABLE.gpu_request,
    is_data=True,
    maps=True,
)
TASK = Route(
    "task",
    "Ray's limit for a task's function is {limit}.",
    hand_over=_BY_REFERENCE,
    argument=".remote()",
    gpu_request="give the task a GPU with @ray.remote(num_gpus=1)",
    copies=1,
)
ACTOR = Route(
    "actor",
    "Ray's limit for an actor's class is {limit}.",
    has_constructor=True,
    hand_over=_BY_REFERENCE,
    argument=".remote()",
    gpu_request="give the actor a GPU with @ray.remote(num_gpus=1)",
    copies=1,
    maps=True,
)
ARGUMENT = Route(
    "argument", "Ray stores an argument anew for each call.", runs_in="task", can_enclose=False
)
TRAINING_LOOP = Route(
    "training loop",
    "Ray Train sets no limit, and each worker loads a copy.",
    hand_over=_BY_REFERENCE,
    argument="train_loop_config",
    gpu_request="give the workers a GPU with ScalingConfig(use_gpu=True)",
    is_stored=True,
)
MAP_FUNCTION = Route(
    "map function",
    "Ray Data sets no limit, and each worker loads a copy.",
    has_constructor=True,
    hand_over=_BY_REFERENCE,
    argument="fn_kwargs",
    gpu_request="pass num_gpus=1 along with the function",
    is_stored=True,
)
DEPLOYMENT = Route(
    "deployment",
    "Serve saves all of a cluster's deployments as one message, of at most 512 MiB.",
    has_constructor=True,
    argument=".bind()",
    gpu_request="give it a GPU with ray_actor_options={'num_gpus': 1}",
    is_one_message=True,
    obstacle="A deployment outlives this process, and so would lose offloaded data",
    can_enclose=False,
    outlives_process=True,
)
APP = replace(DEPLOYMENT, place="in a function that you give to serve.ingress")
"""That of the ASGI app, which `serve.ingress` copies through a pickle."""
ENVIRONMENT_CREATOR = Route(
    "environment creator",
    "Each worker fetches a copy from Tune's registry.",
    hand_over=_BY_REFERENCE,
    is_one_message=True,
    obstacle="A registered environment can be needed after offloaded data is gone",
)
ENVIRONMENT = Route(
    "environment",
    "RLlib sets no limit, and each environment runner loads a copy.",
    has_constructor=True,
    hand_over=_BY_REFERENCE,
    argument="env_config",
    gpu_request="give the runners a GPU with num_gpus_per_env_runner=1",
    is_stored=True,
    can_enclose=False,
)
ELSEWHERE = Route(
    "trainable",
    "Each process that it is sent to loads a copy.",
    runs_in="worker",
    can_enclose=False,
    is_rays=False,
)
"""For a program that does not use Ray."""
PORTABLE = replace(ELSEWHERE, subject="object", can_enclose=True, is_nested=True)


def as_it_would_go(obj: Any, pickler: Pickler = "ray") -> tuple[Any, Route]:
    """What would be pickled if `obj` were submitted, and the route that it would take."""
    if pickler != "ray" or not is_ray_in_use():
        return obj, replace(ELSEWHERE, pickler=pickler)
    if ray_remote.is_remote(obj):
        return ray_remote.body(obj) or obj, ACTOR if ray_remote.is_actor_class(obj) else TASK
    if (code := ray_libraries.code_of(obj)) is not None:
        return code, DEPLOYMENT
    return obj, TRAINABLE
