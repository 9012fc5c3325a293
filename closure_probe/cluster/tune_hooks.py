"""The places where Tune pickles a trainable."""

from __future__ import annotations

import contextlib
from typing import Any

from closure_probe.capture.counter import pickled_size
from closure_probe.cluster import trainables
from closure_probe.cluster.entry_point import LARGEST_MESSAGE, EntryPoint, exported_route
from closure_probe.cluster.worker.stand_in import is_stand_in, original_of
from closure_probe.compat import ray_archive, ray_core, ray_tune
from closure_probe.report import wording
from closure_probe.submission.decision import Decision, Offload, Submit, decide
from closure_probe.submission.session import SESSION

TUNE = EntryPoint("Tune", "ray.tune", (*ray_core.NAMES, *ray_tune.NAMES, *ray_archive.NAMES))

_COPIES = 2  # from its second trial on, an experiment's actor holds the trainable twice


@TUNE.intercepts("ray.tune.tune:run")
def _run(run: Any, /, run_or_experiment: Any, *args: Any, **options: Any) -> Any:
    """Decide on each trainable of a run. `Tuner.fit` and `run_experiments` end here too."""
    is_list = isinstance(run_or_experiment, list)
    with contextlib.ExitStack() as until_done:
        experiments = run_or_experiment if is_list else [run_or_experiment]
        prepared = [_prepare(each, options, until_done) for each in experiments]
        return run(prepared if is_list else prepared[0], *args, **options)


def _prepare(experiment: Any, options: Any, until_done: contextlib.ExitStack) -> Any:
    """What Tune gets in place of one trainable, registered name or `Experiment`."""
    from ray.tune import Experiment

    given = experiment
    if isinstance(experiment, Experiment):
        given, options = experiment.run_identifier, experiment.spec
    found = _looked_up(given)
    decision = _decide(original_of(found) or found, options.get("config"))
    if is_stand_in(found):  # it was offloaded when it was registered
        decision = Submit()
    resources = options.get("resources_per_trial")
    submitted = until_done.enter_context(
        trainables.prepared(found, decision, resources, keeps_name=not isinstance(given, str))
    )
    until_done.enter_context(SESSION.run_of(submitted))
    if not isinstance(given, str):
        return submitted
    if submitted is not found:
        until_done.enter_context(ray_tune.registered_meanwhile(given, submitted))
    return experiment


@TUNE.intercepts("ray.tune.registry:register_trainable")
def _register(register: Any, /, name: str, trainable: Any, *args: Any, **options: Any) -> Any:
    """Offload a trainable that is too large to register, until its name is registered again.

    Any other is left to Tune, whose copy is decided on at each run.
    """
    decision: Decision = Submit()
    if _is_watched(trainable) and not SESSION.is_running(trainable):
        size = pickled_size(trainable)
        if size is None or size > LARGEST_MESSAGE:
            decision = _decide(trainable)
    with contextlib.ExitStack() as held:
        if isinstance(decision, Offload):
            trainable = held.enter_context(trainables.prepared(trainable, decision))
        result = register(name, trainable, *args, **options)
        with SESSION.registered.pop(name, contextlib.nullcontext()):
            if isinstance(decision, Offload):
                SESSION.registered[name] = held.pop_all()
    return result


@TUNE.intercepts(ray_tune.TUNER_VALIDATION)
def _validate(validate: Any, tuner: Any, /, trainable: Any, *args: Any, **options: Any) -> Any:
    """Spare a new `Tuner` its trial pickle, which takes twice the trainable's size in memory.

    A trainable that pickles is decided on at `fit`, and Tune checks only its name now. One that
    does not is decided on here, since Tune would not let it get that far.
    """
    if _is_watched(trainable):
        if pickled_size(trainable) is None:
            _decide(trainable)
        else:
            trainable = ray_tune.named_like(type("Namesake", (), {}), trainable)
    return validate(tuner, trainable, *args, **options)


@TUNE.intercepts("ray.tune.tuner:Tuner.__init__")
def _construct(construct: Any, tuner: Any, /, trainable: Any = None, **options: Any) -> Any:
    """Decide early under Ray Client, where a new `Tuner` uploads its trainable at once."""
    if ray_core.is_client():
        _decide(trainable, options.get("param_space"))
    return construct(tuner, trainable, **options)


@TUNE.intercepts("ray.tune.tune:run_experiments")
def _run_experiments(run: Any, /, experiments: Any, *args: Any, **options: Any) -> Any:
    """Decide early under Ray Client, where this reaches `tune.run` only after the upload."""
    from ray.tune import Experiment

    if ray_core.is_client():
        for each in experiments if isinstance(experiments, list) else [experiments]:
            for spec in [each.spec] if isinstance(each, Experiment) else each.values():
                _decide(_looked_up(spec.get("run")), spec.get("config"))
    return run(experiments, *args, **options)


def _decide(trainable: Any, config: Any = None) -> Decision:
    if not _is_trainable(trainable):
        return Submit()  # Tune has its own errors for that
    route = exported_route("trainable", wording.TRAINABLE, _COPIES)
    return decide(trainable, route, config if isinstance(config, dict) else None)


def _looked_up(trainable: Any) -> Any:
    """The class that is registered under a name. Anything else is returned as it is."""
    from ray.tune.registry import get_trainable_cls

    return get_trainable_cls(trainable) if isinstance(trainable, str) else trainable


def _is_watched(trainable: Any) -> bool:
    return _is_trainable(trainable) and SESSION.terms_for(trainable) is not None


def _is_trainable(obj: Any) -> bool:
    """Whether `obj` is a function or class of the user's that Tune can run."""
    from ray.tune import Trainable

    if isinstance(obj, type):
        return issubclass(obj, Trainable) and not is_stand_in(obj)
    return callable(obj)
