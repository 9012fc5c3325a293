"""A handler for each of the places where Tune pickles a trainable. `_run` is the usual one."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import sys
from typing import Any

from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster import (
    configs,
    following,
    parameters,
    search_spaces,
    trainables,
    trial_traces,
)
from closure_probe.cluster.configs import MovedValues, may_move_values
from closure_probe.cluster.entry_point import EntryPoint, with_obstacles
from closure_probe.cluster.libraries import lazy_function
from closure_probe.cluster.payloads import enclosed
from closure_probe.cluster.trainables import is_stand_in, original_of
from closure_probe.compat import ray_core, ray_train, ray_tune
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
    for watch in SESSION.own_watches():
        if watch.on_search and ray_train.is_trainer(trainable):  # `tune.run` would not get it
            how = getattr(options.get("tune_config"), "__dict__", {})
            watch.on_search(trainable, {**how, "config": options.get("param_space")})
        if watch.results_folder:
            options["run_config"] = _stored_in(watch.results_folder, options.get("run_config"))
    decision = (
        decide_on(trainable, options.get("param_space")) if ray_core.is_client() else Submit()
    )
    with decision.first_pass.lent():
        return construct(tuner, trainable, **options)


def _stored_in(folder: str, run_config: Any) -> Any:
    """A new `Tuner` saves itself at once, over any experiment that has its name."""
    from ray import train, tune

    moved = copy.copy(run_config) if run_config else getattr(tune, "RunConfig", train.RunConfig)()
    moved.storage_path, moved.storage_filesystem = folder, None
    return moved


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


# Decide on the trainables of one `tune.run`, and make what Tune gets in their place.

Options = dict[str, Any]
"""The keywords of `tune.run`, or the `spec` of an `Experiment`."""


class TuneRun:
    """One call of `tune.run`. What it stores and registers lasts until `until_done` closes."""

    def __init__(self, options: Options, until_done: contextlib.ExitStack, count: int) -> None:
        """`count` is the number of experiments. The config in `options` may be replaced."""
        self._options, self._until_done = options, until_done
        self._can_pack = not ray_tune.PACKING.why_lost()
        # Tune knows a trainable by its name, so two experiments could not get different values.
        self._is_alone = count == 1
        self.is_traced = False
        self.moved = MovedValues(until_done)

    def prepare(self, given: Any) -> Any:
        """What Tune gets in place of a trainable, a registered name or an `Experiment`."""
        from ray.tune import Experiment

        if isinstance(given, Experiment):
            return self._prepare_experiment(given)
        if isinstance(given, str):
            return self._prepare_name(given, self._options)
        return self._prepare_trainable(given, self._options, keeps_name=True)

    def _prepare_trainable(
        self, trainable: Any, options: Options, *, keeps_name: bool, is_pickled_next: bool = True
    ) -> Any:
        """Return the trainable itself, a subclass of it, or a stand-in."""
        original = original_of(trainable) or trainable
        terms = SESSION.terms_for(original)
        tickets = self._move_values(original, options) if is_trainable(original) else None
        # A stand-in was packed when it was registered. It is packed anew only to get moved values.
        is_done = is_stand_in(trainable) and (original is trainable or tickets is None)
        decision = decide_on(
            original, options.get("config"), is_pickled_next=is_pickled_next and not is_done
        )
        if is_done or not self._can_pack:
            original, decision = trainable, Submit(decision.first_pass)
        self.is_traced |= decision.settings.trace_memory and not ray_core.OFFLOADING.why_lost()
        resources = options.get("resources_per_trial")
        submitted = self._until_done.enter_context(
            trainables.prepared(
                original, decision, resources, keeps_name=keeps_name, tickets=tickets
            )
        )
        self._until_done.enter_context(SESSION.run_of(submitted))
        self._until_done.enter_context(following.into_trials(terms and terms.settings))
        return submitted

    def _prepare_name(self, name: str, options: Options) -> str:
        """Have `name` stand for the prepared trainable until the run ends."""
        registered = looked_up(name)
        is_packed = self._can_pack and _will_be_packed(name, registered)
        submitted = self._prepare_trainable(
            registered, options, keeps_name=False, is_pickled_next=is_packed
        )
        if submitted is not registered:
            self._until_done.enter_context(ray_tune.registered_meanwhile(name, submitted))
        return name

    def _prepare_experiment(self, experiment: Any) -> Any:
        """An `Experiment` has registered its trainable already, and has options of its own."""
        spec = experiment.spec.copy()
        if isinstance(experiment.run_identifier, str):
            self._prepare_name(experiment.run_identifier, spec)
        if self.moved:
            experiment = copy.copy(experiment)
            experiment.spec = spec
        return experiment

    def _move_values(self, trainable: Any, options: Options) -> dict[str, bytes] | None:
        """Prepare the data that comes with `trainable`, and move heavy values out of its config.

        Returns:
            The tickets for those values, or None if no config will have a label.
        """
        parameters.check_unflushed(trainable)
        if not (self._is_alone and may_move_values(trainable)):
            return None
        if isinstance(options.get("config"), dict):
            options["config"] = self.moved.out_of(options["config"], trainable)
        # The saved trials of a resumed run may have labels in their configs.
        is_resumed = self._options.get("resume") or self._options.get("resume_config")
        return self.moved.tickets if self.moved or is_resumed else None


def _will_be_packed(name: str, registered: Any) -> bool:
    """Whether the pickle that Tune has registered is to be replaced by ours, or refused."""
    terms = SESSION.terms_for(registered)
    if not (terms and terms.settings) or ray_core.is_client():
        return False
    budget = min(terms.settings.budget_bytes, TRAINABLE.limit.safe_bytes if TRAINABLE.limit else 0)
    is_over = terms.settings.on_oversize != "warn" and ray_tune.registered_size(name) > budget
    return is_over or bool(terms.settings.leave)


def decide_on(
    trainable: Any,
    config: Any = None,
    *,
    is_pickled_next: bool = True,
    first_pass: FirstPass | None = None,
) -> Decision:
    if not is_trainable(trainable):
        return Submit()  # Tune has its own errors for that
    route = with_obstacles(TRAINABLE, ray_tune.PACKING)
    space = config if isinstance(config, dict) else None
    return decide(trainable, route, space, is_pickled_next=is_pickled_next, first_pass=first_pass)


def looked_up(trainable: Any) -> Any:
    """The class that is registered under a name. Anything else is returned as it is."""
    from ray.tune.registry import get_trainable_cls

    return get_trainable_cls(trainable) if isinstance(trainable, str) else trainable


def is_trainable(obj: Any) -> bool:
    """Whether `obj` is a function or class of the user's that Tune can run."""
    from ray.tune import Trainable

    if isinstance(obj, type):
        return issubclass(obj, Trainable) and not is_stand_in(obj)
    return callable(obj)
