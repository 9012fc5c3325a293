"""A handler for each of the places where Tune pickles a trainable. `_run` is the usual one."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.cluster import configs, parameters, search_spaces, trainables, trial_traces
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.envelope import enclosed
from closure_probe.cluster.tune_runs import Run, decide_on, is_trainable, looked_up
from closure_probe.cluster.worker import proxies
from closure_probe.compat import ray_core, ray_tune
from closure_probe.measuring import measure
from closure_probe.routes import ENVIRONMENT_CREATOR, ONE_MESSAGE
from closure_probe.submission import notices
from closure_probe.submission.decision import Decision, Enclose, Pack, Submit, decide
from closure_probe.submission.session import SESSION

TUNE = EntryPoint(
    "Tune",
    "ray.tune",
    [ray_core.CONNECTION],
    [ray_tune.PACKING, ray_tune.PARAMETERS, ray_tune.IDLE_SESSION],
)


@TUNE.intercepts("ray.tune.tune:run")
def _run(run: Any, /, run_or_experiment: Any, *args: Any, **options: Any) -> Any:
    """Decide on each trainable of a run. `Tuner.fit` and `run_experiments` end here too."""
    for watch in SESSION.own_watches():
        if watch.on_search:
            watch.on_search(run_or_experiment, options)
    is_list = isinstance(run_or_experiment, list)
    with notices.kept_in_notebook(), contextlib.ExitStack() as until_done:
        experiments = run_or_experiment if is_list else [run_or_experiment]
        this_run = Run(options, until_done, len(experiments))
        prepared = [this_run.prepare(each) for each in experiments]
        if this_run.is_traced:
            until_done.enter_context(trial_traces.collected(options))
        analysis = run(prepared if is_list else prepared[0], *args, **options)
        if this_run.moved:
            this_run.moved.put_back(analysis.trials)
    return analysis


@TUNE.intercepts("ray.tune.registry:register_trainable")
def _register(register: Any, /, name: str, trainable: Any, *args: Any, **options: Any) -> Any:
    """Pack a trainable that Tune could not register as it is. Any other is decided on at each run.

    The packed trainable stays stored until its name is registered again.
    """
    decision: Decision = Submit()
    if _is_watched(trainable) and not SESSION.is_running(trainable):
        size = pickled_size(trainable)
        if size is None or size > ONE_MESSAGE.safe_bytes or _needs_repair_to_load(trainable):
            decision = decide_on(trainable)
    with contextlib.ExitStack() as held:
        if isinstance(decision, Pack):
            trainable = held.enter_context(trainables.prepared(trainable, decision))
        result = register(name, trainable, *args, **options)
        with SESSION.registered.pop(name, contextlib.nullcontext()):
            if isinstance(decision, Pack):
                SESSION.registered[name] = held.pop_all()
    return result


@TUNE.intercepts(ray_tune.TUNER_VALIDATION)
def _validate(validate: Any, tuner: Any, /, trainable: Any, *args: Any, **options: Any) -> Any:
    """Spare a new `Tuner` its test pickle, which takes twice the trainable's size in memory.

    If the trainable pickles, or will once it is repaired, Tune gets an empty class of the same name
    to check, and the trainable is decided on at `fit`. If not, it is decided on here, since Tune's
    own error would come before `fit`.
    """
    if _is_watched(trainable) and not ray_tune.PACKING.why_lost():
        if not _is_repaired(trainable) and pickled_size(trainable) is None:
            decide_on(trainable)
        else:
            trainable = ray_tune.named_like(type("Namesake", (), {}), trainable)
    return validate(tuner, trainable, *args, **options)


@TUNE.intercepts(ray_tune.TUNER_FIT)
def _fit(fit: Any, tuner: Any, /) -> Any:
    """Under `repair`, have a `Tuner` pass the user's own values on to `tune.run`.

    Its deep copy would fail on a lock, and would part a scripted model from its optimizer.
    """
    space = getattr(tuner, "param_space", None)
    if not isinstance(space, dict) or not configs.may_move_values(tuner.trainable):
        return fit(tuner)
    tuner.param_space = search_spaces.uncopied(space)
    try:
        return fit(tuner)
    finally:
        tuner.param_space = space


@TUNE.intercepts("ray.tune.tuner:Tuner.__init__")
def _construct(construct: Any, tuner: Any, /, trainable: Any = None, **options: Any) -> Any:
    """Decide early under Ray Client, where a new `Tuner` uploads its trainable at once."""
    if ray_core.is_client():
        decide_on(trainable, options.get("param_space"))
    return construct(tuner, trainable, **options)


@TUNE.intercepts("ray.tune.tune:run_experiments")
def _run_experiments(run: Any, /, experiments: Any, *args: Any, **options: Any) -> Any:
    """Decide early under Ray Client, where this reaches `tune.run` only after the upload."""
    from ray.tune import Experiment

    if ray_core.is_client():
        for each in experiments if isinstance(experiments, list) else [experiments]:
            for spec in [each.spec] if isinstance(each, Experiment) else each.values():
                decide_on(looked_up(spec.get("run")), spec.get("config"))
    return run(experiments, *args, **options)


@TUNE.intercepts("ray.tune.trainable.util:with_parameters")
def _with_parameters(attach: Any, /, trainable: Any, **values: Any) -> Any:
    if is_trainable(trainable):
        return parameters.attached(attach, trainable, values)
    return attach(trainable, **values)


@TUNE.intercepts("ray.tune.registry:register_env")
def _register_env(register: Any, /, name: str, env_creator: Any) -> Any:
    """Check an RLlib environment's creator, which each worker fetches from Tune's registry."""
    if callable(env_creator) and not ray_core.is_rays_own(env_creator):
        route = dataclasses.replace(ENVIRONMENT_CREATOR, can_enclose=not ray_core.is_client())
        if isinstance(decision := decide(env_creator, route), Enclose):
            env_creator = proxies.function(env_creator, enclosed(env_creator, decision))
    return register(name, env_creator)


def _is_watched(trainable: Any) -> bool:
    return is_trainable(trainable) and SESSION.terms_for(trainable) is not None


def _needs_repair_to_load(trainable: Any) -> bool:
    """Whether it loads only once repaired. Tune loads a registered trainable before any run."""
    return _is_repaired(trainable) and bool(measure(trainable).paths_with("unloadable"))


def _is_repaired(trainable: Any) -> bool:
    """Whether `repair` or `leave` applies to it."""
    terms = SESSION.terms_for(trainable)
    return (
        bool(terms and terms.settings and terms.settings.changes_pickle)
        and not ray_core.is_client()
    )
