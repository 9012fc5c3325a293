"""A trainable class whose trials explain an out-of-memory error, and leave their trace.

A worker that lacks this package or torch runs it untraced.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.wrappers import file_of
from closure_probe.compat import ray_tune


def traced_class(real: Any) -> type:
    """A subclass of `real` that runs the user's code inside a memory trace."""
    own_file = file_of(real)

    def new_tracer() -> Any:
        try:
            from closure_probe.step.trials import Tracer

            return Tracer(own_file)
        except ImportError as error:
            logging.getLogger("closure_probe").warning("This trial is not traced: %s", error)
            return contextlib.nullcontext

    def leave_trace(self: Any) -> None:
        tracer: Any = getattr(self, "_closure_probe_tracer", None)
        if hasattr(tracer, "outcome"):
            from closure_probe.cluster.trial_traces import leave

            leave(self._closure_probe_trial, tracer)

    def traced(method: str, *, starts_trial: bool) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if starts_trial or self._closure_probe_trial != self.trial_id:
                leave_trace(self)  # Tune may give an actor one trial after another
                self._closure_probe_tracer, self._closure_probe_trial = new_tracer(), self.trial_id
            try:
                with self._closure_probe_tracer():
                    return getattr(real, method)(self, *args, **kwargs)
            except Exception:
                leave_trace(self)
                raise

        return call

    def stop(self: Any) -> None:
        try:
            real.stop(self)
        finally:
            leave_trace(self)

    first, *later = ray_tune.working_methods(real)
    members: dict[str, Any] = {method: traced(method, starts_trial=False) for method in later}
    members.update({first: traced(first, starts_trial=True), "__module__": real.__module__})
    return type(real)(real.__name__, (real,), {**members, "stop": stop})  # type: ignore[no-any-return]
