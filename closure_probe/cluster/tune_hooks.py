"""The places where Tune pickles a trainable. Each hook asks a `Reviewer` what to do first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import ray
import ray.tune.tune
from ray.tune import Experiment, Trainable, register_trainable
from ray.tune.registry import get_trainable_cls

from closure_probe.cluster import gpus, limits
from closure_probe.cluster.intercepting import intercepted
from closure_probe.cluster.offloading import as_class, offloaded
from closure_probe.cluster.stand_in import is_stand_in, original_of
from closure_probe.errors import ClosureTooLargeError
from closure_probe.private import ray_internals
from closure_probe.report import Report


class Reviewer(Protocol):
    @property
    def copy_on_write(self) -> bool: ...

    def pickled_size(self, trainable: Any) -> int:
        """Measure a trainable that is not being run yet. Raise if it cannot be pickled."""

    def review(self, trainable: Any, param_space: dict[str, Any] | None) -> Report | None:
        """Raise, warn or pass. Return the report if the trainable is to be offloaded."""


class TuneHooks:
    def __init__(self, reviewer_for: Callable[[Any], Reviewer | None]) -> None:
        self._find_reviewer = reviewer_for
        self._running: list[Any] = []
        self._held_for_names: dict[str, contextlib.ExitStack] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            intercepted(ray.tune.tune.run, self._run),
            intercepted(register_trainable, self._register),
            intercepted(ray_internals.tuner_validation(), self._validate),
        ):
            yield

    def _reviewer(self, trainable: Any) -> Reviewer | None:
        """None also for what is no trainable at all, which Tune has its own errors for."""
        if isinstance(trainable, type):
            is_trainable = issubclass(trainable, Trainable) and not is_stand_in(trainable)
        else:
            is_trainable = callable(trainable)
        return self._find_reviewer(trainable) if is_trainable else None

    def _run(self, run: Any, /, run_or_experiment: Any, *args: Any, **options: Any) -> Any:
        """`tune.run`, which `Tuner.fit` and `run_experiments` end in."""
        is_list = isinstance(run_or_experiment, list)
        experiments = run_or_experiment if is_list else [run_or_experiment]
        with contextlib.ExitStack() as until_done:
            submitted = [self._submit(each, options, until_done) for each in experiments]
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

        config = options.get("config")
        report = reviewer.review(trainable, config if isinstance(config, dict) else None)
        if report is None or trainable is not submitted:
            self._running.append(trainable)
            until_done.callback(self._finish, trainable)
            return experiment
        _refuse_under_client(report)
        gpus.check_gpus(as_class(trainable), options.get("resources_per_trial"), report)
        moved = offloaded(trainable, report, copy_on_write=reviewer.copy_on_write)
        stand_in = until_done.enter_context(moved)
        if not isinstance(name, str):
            return stand_in
        until_done.enter_context(ray_internals.registration_kept(name))
        register_trainable(name, stand_in)
        return experiment

    def _finish(self, trainable: Any) -> None:
        del self._running[[id(each) for each in self._running].index(id(trainable))]

    def _register(self, register: Any, /, name: str, trainable: Any, *args: Any, **kw: Any) -> Any:
        """Registering is left to Tune, and the run reviews its copy, unless Tune cannot make one.

        The payload then is the registration, and stays until the name is registered again.
        """
        is_reviewed = any(trainable is each for each in self._running)
        reviewer = None if is_reviewed else self._reviewer(trainable)
        with contextlib.ExitStack() as held:
            too_large = reviewer and reviewer.pickled_size(trainable) > limits.LARGEST_REGISTRATION
            if reviewer and too_large and (report := reviewer.review(trainable, None)):
                _refuse_under_client(report)
                moved = offloaded(trainable, report, copy_on_write=reviewer.copy_on_write)
                trainable = held.enter_context(moved)
            result = register(name, trainable, *args, **kw)
            with self._held_for_names.pop(name, contextlib.nullcontext()):
                if too_large:
                    self._held_for_names[name] = held.pop_all()
        return result

    def _validate(self, validate: Any, /, tuner: Any, trainable: Any, *args: Any, **kw: Any) -> Any:
        """A new `Tuner` would pickle the trainable, at twice its size in memory, to no end."""
        if reviewer := self._reviewer(trainable):
            reviewer.pickled_size(trainable)
            namesake = type("Namesake", (), {})
            ray_internals.name_like(namesake, trainable)
            trainable = namesake
        return validate(tuner, trainable, *args, **kw)


def _refuse_under_client(report: Report) -> None:
    if ray.util.client.ray.is_connected():
        raise ClosureTooLargeError(
            "The trainable is over its budget, and cannot be offloaded through Ray Client. Run the "
            "script on the cluster, for example as a Ray job.",
            report,
        )
