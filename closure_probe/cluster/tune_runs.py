"""Decide on the trainables of one `tune.run`, and make what Tune gets in their place."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster import following, parameters, trainables
from closure_probe.cluster.configs import MovedValues, may_move_values
from closure_probe.cluster.entry_point import as_things_stand
from closure_probe.cluster.trainables import is_stand_in, original_of
from closure_probe.compat import ray_core, ray_tune
from closure_probe.guards.decision import Decision, Submit, decide
from closure_probe.guards.session import SESSION
from closure_probe.routes import TRAINABLE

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
    route = as_things_stand(TRAINABLE, ray_tune.PACKING)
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
