"""What the classes do that Tune gets in a trainable's place. `cluster/trainables.py` makes them.

A *stand-in* is small, and forwards each call to an instance of the real class, which it fetches. A
*subclass* has hooks around some methods, which trace memory or fetch the values of a config. A hook
takes the plain method, and then the arguments of the call.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
import sys
import threading
from collections.abc import Collection
from typing import Any

from closure_probe.shipping import shipped
from closure_probe.worker.labels import LOOK_INSIDE, labels_in, labels_replaced, replaced

# A stand-in


class RealClass:
    """Calling it gives the class behind a stand-in: the driver's own, or else the ticket's."""

    def __init__(self, token: str, ticket: bytes) -> None:
        self.token, self.ticket = token, ticket
        self._loaded: Any = None

    def __call__(self) -> Any:
        session = getattr(sys.modules.get("closure_probe.guards.session"), "SESSION", None)
        if original := session and session.originals.get(self.token):
            return original
        if self._loaded is None:
            self._loaded = pickle.loads(self.ticket)
        return self._loaded

    def __reduce__(self) -> tuple[Any, ...]:
        return shipped(RealClass), (self.token, self.ticket)


@shipped
def construct(real: RealClass, self: Any, /, *args: Any, **kwargs: Any) -> None:
    self._real = real()(*args, **kwargs)


@shipped
def call_method(name: str, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(self._real, name)(*args, **kwargs)


@shipped
def call_class_method(real: RealClass, name: str, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(real(), name)(*args, **kwargs)


@shipped
def get_attribute(self: Any, name: str) -> Any:
    if "_real" not in vars(self) or name.startswith("__"):
        raise AttributeError(name)
    return getattr(self._real, name)


@shipped
def get_class_attribute(real: RealClass, names: Collection[str], cls: type, name: str) -> Any:
    """Ray reads only the attributes that `dir` lists, so it never makes this fetch the class."""
    if name not in names:
        raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
    return getattr(real(), name)


@shipped
def describe(name: str, self: Any) -> str:
    return repr(self._real) if "_real" in vars(self) else name


@shipped
def load_and_run(real: RealClass, name: str, self: Any, /, *args: Any) -> Any:
    """Load a function trainable anew on the thread that runs it, as a SQLite connection needs."""
    return getattr(pickle.loads(real.ticket), name)(self, *args)


# A subclass


@shipped
def call_hook(hook: Any, real: type, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The method is looked up only now, so a subclass's pickle holds nothing but its base."""
    return hook(getattr(real, name), *args, **kwargs)


# Hooks that trace memory. A worker that lacks this package or torch runs untraced.


@shipped
def trace(
    own_file: str | None, starts_trial: bool, plainly: Any, self: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if starts_trial or self._closure_probe_trial != self.trial_id:
        _leave_trace(self)  # Tune may give an actor one trial after another
        is_reused = getattr(self, "_closure_probe_trial", self.trial_id) != self.trial_id
        self._closure_probe_tracer = _new_tracer(own_file, is_reused)
        self._closure_probe_trial = self.trial_id
    try:
        with self._closure_probe_tracer():
            return plainly(self, *args, **kwargs)
    except Exception:
        _leave_trace(self)
        raise


@shipped
def stop_tracing(plainly: Any, self: Any) -> None:
    try:
        plainly(self)
    finally:
        _leave_trace(self)


@shipped
def trace_worker(run: str, own_file: str | None, loop: Any, /, *args: Any) -> Any:
    """Run a training loop in one of Train's workers."""
    tracer = _new_tracer(own_file, False)
    try:
        with tracer():
            return loop(*args)
    finally:
        if hasattr(tracer, "outcome"):
            from closure_probe.cluster.trial_traces import leave_as_worker

            leave_as_worker(run, tracer)


def _new_tracer(own_file: str | None, is_reused: bool) -> Any:
    try:
        from closure_probe.step.trials import Tracer

        return Tracer(own_file, is_reused=is_reused)
    except ImportError as error:
        logging.getLogger("closure_probe").warning("This trial is not traced: %s", error)
        return contextlib.nullcontext


def _leave_trace(self: Any) -> None:
    tracer: Any = getattr(self, "_closure_probe_tracer", None)
    if hasattr(tracer, "outcome"):
        from closure_probe.cluster.trial_traces import leave

        leave(self._closure_probe_trial, tracer, self)


# Hooks that give a trial the values in its config, and its results the labels again.

Tickets = dict[str, bytes]
"""By path, a ticket for a function that returns `{path: value}`.

The other tickets are for the lists of objects that several values share.
"""

Labels = dict[int, tuple[Any, Any]]
"""By the `id` of each value that a trial has fetched, its label and the value."""


@shipped
def run_function(tickets: Tickets, plainly: Any, self: Any, config: Any) -> Any:
    """A function gets its values on its own thread, which a SQLite connection needs."""
    self._closure_probe_labels = {}
    self.config = _with_values(config, tickets, self._closure_probe_labels)
    return plainly(self, self.config)


@shipped
def configure(
    tickets: Tickets, plainly: Any, self: Any, config: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """For a constructor of the user's, which may read the config."""
    self._closure_probe_labels = {}
    return plainly(self, _with_values(config, tickets, self._closure_probe_labels), *args, **kwargs)


@shipped
def reset(
    tickets: Tickets, plainly: Any, self: Any, new_config: Any, *args: Any, **kwargs: Any
) -> Any:
    return configure(tickets, plainly, self, new_config, *args, **kwargs)


@shipped
def set_up(tickets: Tickets, plainly: Any, self: Any, config: Any) -> Any:
    """Tune gives `setup` a deep copy, which costs nothing while the labels are still in it."""
    labels = vars(self).setdefault("_closure_probe_labels", {})
    self.config = _with_values(self.config, tickets, labels)
    return plainly(self, _with_values(config, tickets, {}))


@shipped
def request_resources(tickets: Tickets, plainly: Any, cls: type, config: Any) -> Any:
    return plainly(_with_values(config, tickets, {}))


@shipped
def label_results(plainly: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    metrics, labels = plainly(self, *args, **kwargs), vars(self).get("_closure_probe_labels", {})
    if "config" in metrics:
        metrics["config"] = replaced(
            metrics["config"], lambda _, item: labels.get(id(item), [LOOK_INSIDE])[0]
        )
    return metrics


def _with_values(config: Any, tickets: Tickets, labels: Labels) -> Any:
    """Put the values into `config`, and add them to `labels`."""
    values: dict[str, Any] = {}
    for label in labels_in(config):
        values.update(getattr(label, "carried", {}))

    def fetch(label: Any) -> Any:
        if (path := label.closure_probe_path) not in values:
            if path not in tickets:
                raise RuntimeError(
                    f"closure_probe moved {path} out of this experiment's files. To restore "
                    "the experiment, give it the same param_space again."
                )
            values[path] = pickle.loads(tickets[path])()[path]
        labels[id(values[path])] = label, values[path]
        return values[path]

    load_part = functools.cache(lambda name: pickle.loads(tickets[name]))
    thread = vars(threading.current_thread())
    thread["closure_probe_get_shared"] = lambda name, position: load_part(name)[position]
    try:
        return labels_replaced(config, fetch)
    finally:
        del thread["closure_probe_get_shared"]
