"""The worker that makes a plan's sample runs.

It loads the trainable anew for each run, and runs it on a new thread, as Tune does. A Train run
takes place right here, as its first worker alone.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import os
import pickle
import queue
import re
import tempfile
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from closure_probe.capture.objects.wrappers import layers
from closure_probe.cluster import trainables
from closure_probe.cluster.libraries import TRAIN, TRAIN_V1, takes_config
from closure_probe.compat import names, ray_libraries, ray_train, ray_tune
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.plan import Fitted, Request, Values
from closure_probe.predict.planner import Runner, fit_search
from closure_probe.predict.sandbox import Sandbox
from closure_probe.predict.short_loops import Loop
from closure_probe.predict.trial_runs import Bench, Extent, Returned, TrialRun
from closure_probe.step.trace import require_torch
from closure_probe.worker.detours import intercepted, on_import

_NO_CUDA = re.compile(
    r"compiled with CUDA|No CUDA GPUs|no NVIDIA driver|CUDA device but|No supported gpu",
    re.IGNORECASE,
)
_REFUSED_WRITE = re.compile(r"Permission denied|readonly database|unable to open database")

_current: TrialRun
"""The run that is under way. The trainable's code reaches it through `TrainJob.run`."""


class Planner:
    """An actor, because a task's worker could stay alive afterwards, and keep its GPU memory."""

    def plan(self, *args: Any) -> Iterator[str | Fitted | Request]:
        yield from _plan_here(*args)


class _OtherResources(BaseException):
    """Ends the plan in this worker. Its argument is the `Request` for the next."""


def _plan_here(
    code: bytes, data: bytes, request: Request, lacks_gpu: bool, seconds: float
) -> Iterator[str | Fitted | Request]:
    require_torch("plan_search")
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    keys = pickle.loads(data)()["space"].varying

    def run_at(values: Values, extent: Extent, progress: str) -> TrialRun:
        said = ", ".join(f"{key.name} {key.spelled(values[key.name])}" for key in keys)
        messages.put(f"run {progress}, with {said or 'its one config'}")
        cls, config = pickle.loads(code), pickle.loads(data)()["space"].config(values)
        try:
            start = functools.partial(_run_trial, cls, config, bench.sandbox.work)
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                return thread.submit(TrialRun, start, _users_code(cls), bench, extent).result()
        except Exception as error:
            _raise_if_explained(error, lacks_gpu)
            raise
        finally:
            if not gc.get_freeze_count():  # or each run's collection would go through all of torch
                gc.collect()
                gc.freeze()

    def work() -> None:
        try:
            for fitted in fit_search(keys, Runner(run_at)):
                messages.put(fitted)
        except _OtherResources as other:
            messages.put(other.args[0])
        except BaseException as error:
            messages.put(error)

    with tempfile.TemporaryDirectory() as folder, _trainers_run_here(request):
        bench = Bench(Sandbox(folder), seconds)
        threading.Thread(target=work, daemon=True).start()
        while type(message := messages.get()) is str or (
            type(message) is Fitted and message.unfinished
        ):
            yield message
    if isinstance(message, BaseException):
        raise message
    yield message


def _users_code(cls: Any) -> Any:
    """The user's own function or class. For a Trainer, that is its workers' loop."""
    *outer, inner = layers(cls)
    return layers(outer[-1].args[0].loop)[-1] if inner is _run_job else inner


def _raise_if_explained(error: Exception, lacks_gpu: bool) -> None:
    if lacks_gpu and _NO_CUDA.search(str(error)):
        raise ClosureProbeError(
            f"The trainable needs CUDA, and this cluster has no GPU: {describe_error(error)}. Plan "
            "where there is one, or let it use the CPU if torch.cuda.is_available() is false."
        ) from error
    if _REFUSED_WRITE.search(str(error)):
        raise ClosureProbeError(
            f"The trainable raised {describe_error(error)}. Once it trains, its native code and "
            "subprocesses may not write outside a plan's working folder. Use a relative path."
        ) from error


def _run_trial(cls: Any, config: dict[str, Any], folder: str, run: TrialRun) -> None:
    global _current
    _current = run
    with ray_tune.idle_session(folder, run.on_report):
        if hasattr(cls, ray_tune.RUN_FUNCTION):
            getattr(cls, ray_tune.RUN_FUNCTION)(object.__new__(cls), config)
            return
        # Without a storage, a trainable makes itself a folder in ~/ray_results.
        storage = types.SimpleNamespace(trial_fs_path=folder, trial_working_directory=folder)
        takes_storage = {"storage", "kwargs"} & inspect.signature(cls).parameters.keys()
        trainable = cls(config, storage=storage) if takes_storage else cls(config)
        while not trainable.step().get("done"):
            ray_tune.count_iteration(trainable)
            run.on_report()


# Train


class TrainJob(NamedTuple):
    """What a Trainer gives its workers."""

    loop: Any
    config: dict[str, Any]
    datasets: dict[str, Any]
    scaling: Any
    is_v2: bool

    @classmethod
    def of(cls, trainer: Any) -> TrainJob:
        loop, config = ray_libraries.training_loop(trainer)
        datasets, is_v2 = dict(trainer.datasets or {}), ray_train.is_v2(trainer)
        return cls(loop, config or {}, datasets, trainer.scaling_config, is_v2)

    def under(self, config: dict[str, Any]) -> TrainJob:
        """This job with a trial's config put over the trainer's arguments, as a `Tuner` does."""
        if unknown := config.keys() - {"train_loop_config", "datasets", "scaling_config"}:
            raise ClosureProbeError(
                f"A Trainer's {min(unknown)} cannot be planned from param_space, so there is no "
                'verdict. The keys of its loop belong under "train_loop_config".'
            )
        scaling = config.get("scaling_config", self.scaling)
        return self._replace(
            config=_merged(self.config, config.get("train_loop_config", {})),
            datasets=self.datasets | config.get("datasets", {}),
            scaling=type(self.scaling)(**scaling) if isinstance(scaling, dict) else scaling,
        )

    @property
    def request(self) -> Request:
        resources = trainables.asked_resources(ray_train.resources_of_a_worker(self.scaling))
        return Request(resources, is_train=True, has_workers=True)

    def as_trainable(self) -> Any:
        return functools.partial(_run_job, self)

    def run(self) -> None:
        run, folder = _current, os.getcwd()

        def shard(name: str) -> _Shard | None:
            return _Shard(self.datasets[name].iterator(), run) if name in self.datasets else None

        workers = ray_libraries.most_workers(self.scaling)
        with ray_train.as_first_worker(workers, run.on_report, shard, folder, is_v2=self.is_v2):
            self.loop(*[self.config] if takes_config(self.loop) else [])


def _merged(base: Any, changes: Any) -> Any:
    """Put one nested config over another. Tune's own `merge_dicts` would copy every tensor."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{name: _merged(base.get(name), value) for name, value in changes.items()}}


def _run_job(job: TrainJob, config: dict[str, Any]) -> None:
    job.under(config).run()


class _Shard:
    """A dataset's iterator, whose loops are shortened as a loader's are."""

    def __init__(self, iterator: Any, run: TrialRun) -> None:
        self._iterator, self._run = iterator, run

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._iterator, name)
        if name not in ("iter_batches", "iter_torch_batches"):
            return method
        return lambda **options: _Epochs(method(**options), options.get("batch_size"), self._run)


class _Epochs:
    def __init__(self, batches: Any, batch_size: int | None, run: TrialRun) -> None:
        self._batches, self._batch_size, self._run = batches, batch_size, run

    def __iter__(self) -> Iterator[Any]:
        return self._run.loaders.shortened(self._batches, Loop(None, self._batch_size))


def _trainers_run_here(request: Request) -> Any:
    """A context manager in which `fit` runs one worker's loop, and then ends the trainable."""

    def fit(_plainly: Any, trainer: Any, /) -> NoReturn:
        job = TrainJob.of(trainer)
        if not request.is_train:
            raise _OtherResources(job.request)
        job.run()
        raise Returned

    fits = {TRAIN.module: ray_libraries.TRAIN_FIT, TRAIN_V1.module: ray_libraries.TRAIN_V1_FIT}
    hooks = contextlib.ExitStack()

    def hook(module: str) -> None:
        hooks.enter_context(intercepted(names.resolve(fits[module]), fit))

    hooks.enter_context(on_import(fits, hook))
    return hooks
