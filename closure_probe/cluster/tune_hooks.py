"""A handler for each of the places where Tune pickles a trainable. `_run` is the usual one."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from typing import Any

from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster import configs, parameters, search_spaces, trainables, trial_traces
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.library_hooks import lazy_function
from closure_probe.cluster.payloads import enclosed
from closure_probe.cluster.trainables import original_of
from closure_probe.cluster.tune_runs import TuneRun, decide_on, is_trainable, looked_up
from closure_probe.compat import ray_core, ray_tune
from closure_probe.guards import notices
from closure_probe.guards.decision import Decision, Enclose, Pack, Submit, decide
from closure_probe.guards.examination import examine
from closure_probe.guards.session import SESSION
from closure_probe.routes import ENVIRONMENT_CREATOR, ONE_MESSAGE, TRAINABLE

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
        this_run = TuneRun(options, until_done, len(experiments))
        prepared = [this_run.prepare(experiment) for experiment in experiments]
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
    first_pass = FirstPass()
    decision: Decision = Submit(first_pass)
    if _is_watched(trainable) and not SESSION.is_running(trainable):
        with first_pass.record.applied():
            size = pickled_size(trainable)
        is_stuck = size is None or size > ONE_MESSAGE.safe_bytes
        if is_stuck or _needs_repair_to_load(trainable, first_pass):
            decision = decide_on(trainable, first_pass=first_pass)
    with contextlib.ExitStack() as held:
        if isinstance(decision, Pack):
            trainable = held.enter_context(trainables.prepared(trainable, decision))
        with first_pass.lent():
            result = register(name, trainable, *args, **options)
        with SESSION.registered.pop(name, contextlib.nullcontext()):
            if isinstance(decision, Pack):
                SESSION.registered[name] = held.pop_all()
    return result


@TUNE.intercepts("ray.tune.registry:get_trainable_cls")
def _look_up(look_up: Any, /, *args: Any, **options: Any) -> Any:
    """Give a stand-in only to Ray and to us. A callback that asks its trial gets the real class."""
    cls, caller = look_up(*args, **options), sys._getframe(2)  # the frame between is the detour's
    if caller.f_code.co_name == "get_trainable_cls" and caller.f_back:  # the method of `Trial`
        caller = caller.f_back
    is_submitting = package_of(str(caller.f_globals.get("__name__"))) in ("ray", "closure_probe")
    return cls if is_submitting else original_of(cls) or cls


@TUNE.intercepts(ray_tune.TUNER_VALIDATION)
def _validate(validate: Any, tuner: Any, /, trainable: Any, *args: Any, **options: Any) -> Any:
    """Spare a new `Tuner` its test pickle, which takes twice the trainable's size in memory.

    Our own test copies no data, and runs the user's pickling code once, as Tune's would. If the
    trainable pickles, or will once it is repaired, Tune gets an empty class of the same name to
    check, and the trainable is decided on at `fit`. If not, it is decided on here, since Tune's own
    error would come before `fit`.
    """
    if _is_watched(trainable) and not ray_tune.PACKING.why_lost():
        first_pass = FirstPass()
        with first_pass.record.applied():
            size = pickled_size(trainable)
        if size is None and not _is_repaired(trainable):
            decide_on(trainable, first_pass=first_pass)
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
    decision = (
        decide_on(trainable, options.get("param_space")) if ray_core.is_client() else Submit()
    )
    with decision.first_pass.lent():
        return construct(tuner, trainable, **options)


@TUNE.intercepts("ray.tune.tune:run_experiments")
def _run_experiments(run: Any, /, experiments: Any, *args: Any, **options: Any) -> Any:
    """Decide early under Ray Client, where this reaches `tune.run` only after the upload."""
    from ray.tune import Experiment

    if ray_core.is_client():
        for experiment in experiments if isinstance(experiments, list) else [experiments]:
            for spec in (
                [experiment.spec] if isinstance(experiment, Experiment) else experiment.values()
            ):
                decide_on(looked_up(spec.get("run")), spec.get("config"), is_pickled_next=False)
    return run(experiments, *args, **options)


@TUNE.intercepts("ray.tune.trainable.util:with_parameters")
def _with_parameters(attach: Any, /, trainable: Any, **values: Any) -> Any:
    if is_trainable(trainable):
        return parameters.attached(attach, trainable, values)
    return attach(trainable, **values)


@TUNE.intercepts("ray.tune.registry:register_env")
def _register_env(register: Any, /, name: str, env_creator: Any) -> Any:
    """Check an RLlib environment's creator, which each worker fetches from Tune's registry."""
    if not callable(env_creator) or ray_core.is_rays_own(env_creator):
        return register(name, env_creator)
    route = dataclasses.replace(ENVIRONMENT_CREATOR, can_enclose=not ray_core.is_client())
    if isinstance(decision := decide(env_creator, route), Enclose):
        return register(name, lazy_function(env_creator, enclosed(env_creator, decision)))
    with decision.first_pass.lent(whole=True):
        return register(name, env_creator)


def _is_watched(trainable: Any) -> bool:
    return is_trainable(trainable) and SESSION.terms_for(trainable) is not None


def _needs_repair_to_load(trainable: Any, first_pass: FirstPass) -> bool:
    """Whether it loads only once repaired. Tune loads a registered trainable before any run."""
    if not _is_repaired(trainable):
        return False
    return bool(
        examine(trainable, TRAINABLE, record=first_pass.record).report.paths_with("unloadable")
    )


def _is_repaired(trainable: Any) -> bool:
    """Whether `repair` or `leave` applies to it."""
    terms = SESSION.terms_for(trainable)
    return (
        bool(terms and terms.settings and terms.settings.changes_pickle)
        and not ray_core.is_client()
    )
