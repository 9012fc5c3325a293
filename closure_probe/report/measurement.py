"""`measure`: capture an object, advise on it, and freeze the result."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from closure_probe import paths
from closure_probe.advice import advise
from closure_probe.advice.culprits import find_culprits
from closure_probe.capture import collector, repeats
from closure_probe.capture.counter import Omit
from closure_probe.capture.entries import Capture
from closure_probe.capture.memory import memory_sizes
from closure_probe.capture.nodes import freeze
from closure_probe.capture.totals import weigh
from closure_probe.capture.wrappers import layers, name_of
from closure_probe.compat import ray_core, ray_tune
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.paths import printable
from closure_probe.report import Report
from closure_probe.tree import STORED, Node


def measure(
    obj: object, param_space: Mapping[str, Any] | None = None, *, memory: bool = False
) -> Report:
    """Say, byte for byte, what Ray would pickle along with `obj`. This starts no Ray.

    Args:
        obj: A trainable, or any other object.
        param_space: Tune's search space, to check it for heavy values.
        memory: Also fill in each node's `memory_bytes`, which takes longer.

    Raises:
        UnpicklableCaptureError: Only for nesting deeper than pickle can follow. Any other
            unpicklable object is a finding, and the rest is still measured.
    """
    if param_space is not None and not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict or None, not {type(param_space).__name__}.")
    return report_on(obj, param_space, memory=memory)


def report_on(
    obj: object, param_space: Any, *, memory: bool = False, is_pickled_next: bool = False
) -> Report:
    """`measure`, for an object that may be on its way to Ray. `weigh` says why that matters."""
    with collector.paused(), contextlib.ExitStack() as captures:

        def capture(root: object, omit: Omit | None = None, path: str | None = None) -> Capture:
            graph = weigh(root, omit, is_pickled_next=is_pickled_next)
            return captures.enter_context(contextlib.closing(Capture(graph, path)))

        trainable, space = capture(obj), None
        if param_space:
            space = capture(param_space, ray_tune.stays_on_driver, "param_space")
        return _report(trainable, space, memory)


def _report(trainable: Capture, space: Capture | None, memory: bool) -> Report:
    obj = trainable.root.value
    root = freeze(trainable, memory_sizes(trainable) if memory else None, _stored_nodes(obj))
    space_root = freeze(space, memory_sizes(space) if memory else None) if space else None
    report = Report(
        name=name_of(layers(obj)[-1]),
        root=root,
        culprits=find_culprits([root, space_root] if space_root else [root]),
        findings=advise(trainable, space),
        param_space=space_root,
        limit_bytes=ray_core.function_size_limit(),
    )
    for capture in filter(None, (trainable, space)):
        if capture.graph.too_deep is not None:
            path = paths.shorten(printable(capture.owner(capture.graph.too_deep).path), 160)
            raise UnpicklableCaptureError(f"The nesting is too deep to pickle at {path}.", report)
    return report


def _stored_nodes(trainable: object) -> list[Node]:
    summary = "given to tune.with_parameters"
    names = repeats.parameters(trainable)
    return [Node(name, "ObjectRef", STORED, 0, 0, 0, summary) for name in names]
