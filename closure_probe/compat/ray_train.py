"""Make this process look like the first of Train's workers, with no others and no controller.

Torch's fake process group does no communication. DDP and FSDP take it for a real one of any size,
and so allocate what they would there.
"""

from __future__ import annotations

import contextlib
import importlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.compat import ray_tune
from closure_probe.compat.names import is_a
from closure_probe.errors import ClosureProbeError

_V2 = "ray.train.v2.api.data_parallel_trainer.DataParallelTrainer"
_V1 = "ray.train.data_parallel_trainer.DataParallelTrainer"


def is_trainer(obj: object) -> bool:
    return is_v2(obj) or is_a(obj, _V1)


def is_v2(trainer: object) -> bool:
    return is_a(trainer, _V2)


def resources_of_a_worker(scaling: Any) -> dict[str, Any]:
    usual = {"GPU": 1} if scaling.use_gpu else {"CPU": 1}
    return usual | dict(scaling.resources_per_worker or {})


@contextlib.contextmanager
def as_first_worker(
    count: int,
    report: Callable[..., None],
    shard: Callable[[str], Any],
    folder: str,
    *,
    is_v2: bool,
) -> Iterator[None]:
    """`shard` gives what `get_dataset_shard` is to return for a name."""
    ranks = {"world_rank": 0, "local_rank": 0, "node_rank": 0}
    facts = {**ranks, "world_size": count, "local_world_size": count}
    if is_v2:
        session = _v2_session(facts, report, shard)
    else:
        session = ray_tune.idle_session(
            folder, report, **facts, get_dataset_shard=shard, accelerator=None
        )
    with session, _fake_group(count):
        yield


@contextlib.contextmanager
def _v2_session(
    facts: dict[str, int], report: Callable[..., None], shard: Callable[[str], Any]
) -> Iterator[None]:
    install = _module("ray.train.v2._internal.execution.train_fn_utils").set_train_fn_utils
    answers = {**facts, "experiment_name": "plan", "storage": None}
    context = types.SimpleNamespace(**{f"get_{name}": lambda v=v: v for name, v in answers.items()})
    install(
        types.SimpleNamespace(
            report=report,
            get_context=lambda: context,
            get_checkpoint=lambda: None,
            get_all_reported_checkpoints=lambda **_: [],
            get_preemption_info=lambda: None,
            get_dataset_shard=lambda info: shard(info.dataset_name),
            is_distributed=lambda: True,
            barrier=lambda: None,
            broadcast_from_rank_zero=lambda data: data,
        )
    )
    try:
        with ray_tune.session_replaced(None):  # V2 refuses to be called where Tune has one
            yield
    finally:
        install(None)


@contextlib.contextmanager
def _fake_group(count: int) -> Iterator[None]:
    from torch import distributed, nn
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    def with_hook(module: Any, _inputs: object) -> None:
        """DDP's own hook needs a result, which the fake group does not give."""
        if is_a(module, "torch.nn.parallel.DistributedDataParallel") and module not in hooked:
            hooked.add(module)
            with contextlib.suppress(RuntimeError):  # the user has given it another
                module.register_comm_hook(None, noop_hook)

    hooked: weakref.WeakSet[Any] = weakref.WeakSet()
    store = _module("torch.testing._internal.distributed.fake_pg").FakeStore()
    distributed.init_process_group("fake", rank=0, world_size=count, store=store)
    try:
        with nn.modules.module.register_module_forward_pre_hook(with_hook):
            yield
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ClosureProbeError(
            f"Train cannot be planned here, since {name} is missing."
        ) from error
