"""The places where Tune pickles a trainable."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any

from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.cluster import parameters, trainables
from closure_probe.cluster.configs import MovedValues
from closure_probe.cluster.entry_point import (
    GRPC_LIMIT,
    LARGEST_MESSAGE,
    EntryPoint,
    exported_route,
)
from closure_probe.cluster.envelope import envelope
from closure_probe.cluster.worker import proxies
from closure_probe.cluster.worker.stand_in import is_stand_in, original_of
from closure_probe.compat import ray_core, ray_tune
from closure_probe.measuring import measure
from closure_probe.report import wording
from closure_probe.submission import notices
from closure_probe.submission.decision import Decision, Enclose, Pack, Submit, decide
from closure_probe.submission.route import Limit, Route
from closure_probe.submission.session import SESSION
from closure_probe.tree import Wording

TUNE = EntryPoint(
    "Tune", "ray.tune", [ray_core.CONNECTION], [ray_tune.PACKING, ray_tune.PARAMETERS]
)

_COPIES = 2  # from its second trial on, an experiment's actor holds the trainable twice
_ENVIRONMENT = Route(
    "environment creator",
    Wording("Each worker fetches a copy from Tune's registry.", wording.remedy("creator")),
    Limit(LARGEST_MESSAGE, GRPC_LIMIT),
    "A registered environment can be needed after offloaded data is gone",
)


@TUNE.intercepts("ray.tune.tune:run")
def _run(run: Any, /, run_or_experiment: Any, *args: Any, **options: Any) -> Any:
    """Decide on each trainable of a run. `Tuner.fit` and `run_experiments` end here too."""
    is_list = isinstance(run_or_experiment, list)
    with notices.kept_in_notebook(), contextlib.ExitStack() as until_done:
        experiments = run_or_experiment if is_list else [run_or_experiment]
        # Tune knows a trainable by its name, so two experiments could not each have their own.
        moved = (
            MovedValues(until_done)
            if len(experiments) == 1 and not ray_tune.PACKING.why_lost()
            else None
        )
        prepared = [_prepare(each, options, moved, until_done) for each in experiments]
        analysis = run(prepared if is_list else prepared[0], *args, **options)
    if moved:
        moved.put_back(analysis.trials)
    return analysis


def _prepare(
    experiment: Any, options: Any, moved: MovedValues | None, until_done: contextlib.ExitStack
) -> Any:
    """What Tune gets in place of one trainable, registered name or `Experiment`.

    The config in `options` is replaced if values move out of it.
    """
    from ray.tune import Experiment

    given, is_resumed = experiment, bool(options.get("resume") or options.get("resume_config"))
    if isinstance(experiment, Experiment):
        given, options = experiment.run_identifier, experiment.spec.copy()
    found = _looked_up(given)
    owner, configured = original_of(found) or found, None
    if _is_trainable(owner):
        parameters.check_unflushed(owner)
        if moved is not None and moved.applies_to(owner):
            if isinstance(options.get("config"), dict):
                options["config"] = moved.out_of(options["config"], owner)
            configured = moved.configured if moved or is_resumed else None
    decision = _decide(owner, options.get("config"))
    if is_stand_in(found):  # it was packed when it was registered
        is_rewrapped = configured and owner is not found
        found, decision = (owner, decision) if is_rewrapped else (found, Submit())
    if ray_tune.PACKING.why_lost():
        decision = Submit()
    resources, keeps_name = options.get("resources_per_trial"), not isinstance(given, str)
    submitted = until_done.enter_context(
        trainables.prepared(
            found, decision, resources, keeps_name=keeps_name, configured=configured
        )
    )
    until_done.enter_context(SESSION.run_of(submitted))
    if not isinstance(given, str):
        return submitted
    if moved and isinstance(experiment, Experiment):
        experiment = copy.copy(experiment)
        experiment.spec = options
    if submitted is not found or configured:
        until_done.enter_context(ray_tune.registered_meanwhile(given, submitted))
    return experiment


@TUNE.intercepts("ray.tune.registry:register_trainable")
def _register(register: Any, /, name: str, trainable: Any, *args: Any, **options: Any) -> Any:
    """Pack a trainable that Tune could not register as it is, until the name is registered again.

    Any other is left to Tune, whose copy is decided on at each run.
    """
    decision: Decision = Submit()
    if _is_watched(trainable) and not SESSION.is_running(trainable):
        size = pickled_size(trainable)
        if size is None or size > LARGEST_MESSAGE or _needs_repair_to_load(trainable):
            decision = _decide(trainable)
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
    """Spare a new `Tuner` its trial pickle, which takes twice the trainable's size in memory.

    A trainable that pickles, or may yet be made to, is decided on at `fit`, and Tune checks only
    its name now. Any other is decided on here, since Tune would not let it get that far.
    """
    if _is_watched(trainable) and not ray_tune.PACKING.why_lost():
        if not _is_mended(trainable) and pickled_size(trainable) is None:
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


@TUNE.intercepts("ray.tune.trainable.util:with_parameters")
def _with_parameters(attach: Any, /, trainable: Any, **values: Any) -> Any:
    """Decide on each value now, since Tune puts it in the object store at once."""
    if _is_trainable(trainable):
        values = {name: parameters.prepared(name, v, trainable) for name, v in values.items()}
    return attach(trainable, **values)


@TUNE.intercepts("ray.tune.registry:register_env")
def _register_env(register: Any, /, name: str, env_creator: Any) -> Any:
    """RLlib's workers each fetch the creator from Tune's registry, whenever they start."""
    if callable(env_creator) and not ray_core.is_rays_own(env_creator):
        route = dataclasses.replace(_ENVIRONMENT, can_enclose=not ray_core.is_client())
        if isinstance(decision := decide(env_creator, route), Enclose):
            env_creator = proxies.function(env_creator, envelope(env_creator, decision))
    return register(name, env_creator)


def _decide(trainable: Any, config: Any = None) -> Decision:
    if not _is_trainable(trainable):
        return Submit()  # Tune has its own errors for that
    route = exported_route("trainable", wording.TRAINABLE, ray_tune.PACKING, _COPIES)
    return decide(trainable, route, config if isinstance(config, dict) else None)


def _looked_up(trainable: Any) -> Any:
    """The class that is registered under a name. Anything else is returned as it is."""
    from ray.tune.registry import get_trainable_cls

    return get_trainable_cls(trainable) if isinstance(trainable, str) else trainable


def _is_watched(trainable: Any) -> bool:
    return _is_trainable(trainable) and SESSION.terms_for(trainable) is not None


def _needs_repair_to_load(trainable: Any) -> bool:
    """Tune loads what is registered on the driver too, before any run is decided on."""
    return _is_mended(trainable) and bool(measure(trainable).paths_with("unloadable"))


def _is_mended(trainable: Any) -> bool:
    terms = SESSION.terms_for(trainable)
    return bool(terms and terms.settings and terms.settings.mends) and not ray_core.is_client()


def _is_trainable(obj: Any) -> bool:
    """Whether `obj` is a function or class of the user's that Tune can run."""
    from ray.tune import Trainable

    if isinstance(obj, type):
        return issubclass(obj, Trainable) and not is_stand_in(obj)
    return callable(obj)
