"""`measure`: capture an object, advise on it, and freeze the result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_args

from closure_probe import routes
from closure_probe.measuring.examination import examine
from closure_probe.report import Report


def measure(
    obj: object,
    param_space: Mapping[str, Any] | None = None,
    *,
    memory: bool = False,
    pickler: routes.Pickler = "ray",
) -> Report:
    """Say, byte for byte, what Ray would pickle along with `obj`. This starts no Ray.

    Args:
        obj: A trainable, a remote function or class, a deployment, or any other object.
        param_space: Tune's search space, to check it for heavy values.
        memory: Also fill in each node's `memory_bytes`, which takes longer.
        pickler: Which to follow in place of Ray's cloudpickle. "pickle" is the standard one, and
            "multiprocessing" is what spawned processes and DataLoader workers use.

    Raises:
        UnpicklableCaptureError: Only for nesting deeper than pickle can follow. Any other
            unpicklable object is a finding, and the rest is still measured.
    """
    if param_space is not None and not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict or None, not {type(param_space).__name__}.")
    if pickler not in get_args(routes.Pickler):
        raise ValueError(f"pickler must be 'ray', 'pickle' or 'multiprocessing', not {pickler!r}.")
    obj, route = routes.as_it_would_go(obj, pickler)
    if param_space and pickler == "ray":
        route = routes.TRAINABLE
    return examine(obj, route, None, param_space, memory=memory).report
