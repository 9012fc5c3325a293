"""A trainable class whose trials explain an out-of-memory error.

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
            from closure_probe.step.trials import tracer

            return tracer(own_file)
        except ImportError as error:
            logging.getLogger("closure_probe").warning("This trial is not traced: %s", error)
            return contextlib.nullcontext

    def traced(method: str, *, starts_trial: bool) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if starts_trial:
                self._closure_probe_tracer = new_tracer()
            with self._closure_probe_tracer():
                return getattr(real, method)(self, *args, **kwargs)

        return call

    first, *later = ray_tune.working_methods(real)
    members: dict[str, Any] = {method: traced(method, starts_trial=False) for method in later}
    members.update({first: traced(first, starts_trial=True), "__module__": real.__module__})
    return type(real)(real.__name__, (real,), members)  # type: ignore[no-any-return]
