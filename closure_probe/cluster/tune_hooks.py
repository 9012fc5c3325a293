"""The places where Tune pickles a trainable. Each hook asks a `Reviewer` what to do first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ray.tune import Experiment, Trainable, register_trainable
from ray.tune.registry import get_trainable_cls
from ray.tune.trainable import wrap_function

from closure_probe.cluster import gpus
from closure_probe.cluster.detours import Handler
from closure_probe.cluster.payload import Payload
from closure_probe.cluster.worker.stand_in import is_stand_in, make_stand_in, original_of
from closure_probe.cluster.worker.traced_class import traced_class
from closure_probe.compat import ray_core, ray_tune
from closure_probe.report import Report
from closure_probe.submission import route
from closure_probe.submission.route import FindReviewer, Reviewer

_COPIES = 2  # from its second trial on, an experiment's actor holds the trainable twice

_held_for_names: dict[str, contextlib.ExitStack] = {}


def handlers(find: FindReviewer) -> dict[str, Handler]:
    hooks = _TuneHooks(find)
    return {
        "ray.tune.tune:run": hooks.run,
        "ray.tune.tune:run_experiments": hooks.run_experiments,
        "ray.tune.registry:register_trainable": hooks.register,
        "ray.tune.tuner:Tuner.__init__": hooks.construct,
        ray_tune.TUNER_VALIDATION: hooks.validate,
    }


class _TuneHooks:
    def __init__(self, find: FindReviewer) -> None:
        self._find = find

    def _reviewer(self, trainable: Any) -> Reviewer | None:
        """None also for what is no trainable at all, which Tune has its own errors for."""
        if isinstance(trainable, type):
            is_trainable = issubclass(trainable, Trainable) and not is_stand_in(trainable)
        else:
            is_trainable = callable(trainable)
        return self._find(trainable) if is_trainable else None

    def run(self, run: Any, /, run_or_experiment: Any, *args: Any, **options: Any) -> Any:
        """`tune.run`, which `Tuner.fit` and `run_experiments` end in."""
        is_list = isinstance(run_or_experiment, list)
        experiments = run_or_experiment if is_list else [run_or_experiment]
        with contextlib.ExitStack() as until_done:
            submitted = [self._submit(each, options, until_done) for each in experiments]
            until_done.enter_context(route.tune_running(submitted))
            return run(submitted if is_list else submitted[0], *args, **options)

    def _submit(self, experiment: Any, options: Any, until_done: contextlib.ExitStack) -> Any:
        """Return what Tune gets in place of one trainable, registered name or `Experiment`."""
        name = experiment
        if isinstance(experiment, Experiment):
            name, options = experiment.run_identifier, experiment.spec
        submitted = get_trainable_cls(name) if isinstance(name, str) else experiment
        trainable = original_of(submitted) or submitted
        if (reviewer := self._reviewer(trainable)) is None:
            return experiment
        report = _review(reviewer, trainable, options.get("config"))
        if trainable is not submitted or (report is None and not reviewer.trace_memory):
            return experiment

        if report is None:
            stand_in = _as_class(trainable, reviewer)
            ray_tune.name_like(stand_in, trainable)
        else:
            resources = options.get("resources_per_trial")
            gpus.check_gpus(gpus.per_trial(_as_class(trainable, reviewer), resources), report)
            stand_in = until_done.enter_context(_offloaded(trainable, report, reviewer))
        if not isinstance(name, str):
            return stand_in
        until_done.enter_context(ray_tune.registration_kept(name))
        with route.tune_running([stand_in]):
            register_trainable(name, stand_in)
        return experiment

    def register(self, register: Any, /, name: str, trainable: Any, *args: Any, **kw: Any) -> Any:
        """Registering is left to Tune, and the run reviews its copy, unless Tune cannot make one.

        The payload then is the registration, and stays until the name is registered again.
        """
        is_reviewed = any(
            trainable is each for run in route.tune_runs.copy().values() for each in run
        )
        reviewer = None if is_reviewed else self._reviewer(trainable)
        with contextlib.ExitStack() as held:
            too_large = reviewer and reviewer.pickled_size(trainable) > route.LARGEST_MESSAGE
            if reviewer and too_large and (report := _review(reviewer, trainable, None)):
                trainable = held.enter_context(_offloaded(trainable, report, reviewer))
            result = register(name, trainable, *args, **kw)
            with _held_for_names.pop(name, contextlib.nullcontext()):
                if too_large:
                    _held_for_names[name] = held.pop_all()
        return result

    def construct(
        self, construct: Any, tuner: Any, /, trainable: Any = None, **options: Any
    ) -> Any:
        """Under Ray Client a new `Tuner` uploads its trainable at once, and runs remotely."""
        if ray_core.is_client() and (reviewer := self._reviewer(trainable)):
            _review(reviewer, trainable, options.get("param_space"))
        return construct(tuner, trainable, **options)

    def run_experiments(self, run: Any, /, experiments: Any, *args: Any, **options: Any) -> Any:
        """Under Ray Client it uploads its arguments, and reaches `tune.run` only remotely."""
        if ray_core.is_client():
            for each in experiments if isinstance(experiments, list) else [experiments]:
                for spec in [each.spec] if isinstance(each, Experiment) else each.values():
                    named = spec.get("run")
                    trainable = get_trainable_cls(named) if isinstance(named, str) else named
                    if reviewer := self._reviewer(trainable):
                        _review(reviewer, trainable, spec.get("config"))
        return run(experiments, *args, **options)

    def validate(self, validate: Any, tuner: Any, /, trainable: Any, *args: Any, **kw: Any) -> Any:
        """A new `Tuner` would pickle the trainable, at twice its size in memory, to no end."""
        if reviewer := self._reviewer(trainable):
            reviewer.pickled_size(trainable)
            namesake = type("Namesake", (), {})
            ray_tune.name_like(namesake, trainable)
            trainable = namesake
        return validate(tuner, trainable, *args, **kw)


def _review(reviewer: Reviewer, trainable: Any, config: Any) -> Report | None:
    way = route.limited("trainable", _COPIES)
    return reviewer.review(trainable, way, config if isinstance(config, dict) else None)


def _as_class(trainable: Any, reviewer: Reviewer) -> type:
    """The class that Tune would make of `trainable`, traced if that is asked for."""
    cls: type = trainable if isinstance(trainable, type) else wrap_function(trainable)
    return traced_class(cls) if reviewer.trace_memory else cls


@contextlib.contextmanager
def _offloaded(trainable: Any, report: Report, reviewer: Reviewer) -> Iterator[type]:
    """Yield a stand-in, whose payload is in the store until the block ends."""
    real, shared = _as_class(trainable, reviewer), reviewer.copy_on_write
    ray_tune.auto_init()
    with contextlib.closing(Payload(real, report)) as payload:
        stand_in = make_stand_in(real, payload.redeemer(copy_on_write=shared), copy_on_write=shared)
        ray_tune.name_like(stand_in, trainable)
        yield stand_in
