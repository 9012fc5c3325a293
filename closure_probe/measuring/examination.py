"""Measure something that is on its way to workers, and keep what packing it will need."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.advice import Advice, advise
from closure_probe.advice.culprits import find_culprits
from closure_probe.capture.naming import shared_memory
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.memory_sizes import memory_sizes
from closure_probe.capture.naming.nodes import freeze
from closure_probe.capture.naming.shared_memory import Sharing
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import Workers
from closure_probe.capture.objects.pickling import loads_its_own_way
from closure_probe.capture.objects.wrappers import carrier, layers, name_of, stored_parameters
from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.reducer import Reducer, StandardReducer
from closure_probe.capture.sizing.totals import weigh
from closure_probe.compat import ray_core, ray_tune, torch_tensors
from closure_probe.compat.classes import loaded_class
from closure_probe.compat.picklers import is_ray_in_use
from closure_probe.display import printable, shorten
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.legacy.paths import renamed
from closure_probe.measuring.stored import with_stored
from closure_probe.repair.plan import Plan
from closure_probe.report import Report, wording
from closure_probe.report.text import OFFLOADED
from closure_probe.tree import STORED, Finding, Node


class Examination(NamedTuple):
    """A report, with what packing the object will need. Unlike a report, it holds live objects."""

    report: Report
    plan: Plan
    named: dict[int, tuple[object, str]]
    """By `id`, the objects that could fail to load, each with its path."""
    findings_on_code: tuple[Finding, ...]
    """The report's findings, without those on the search space and on stored data."""
    shareable_bytes: int = 0
    """What workers would share of the object itself, under `share=True`."""

    @property
    def runs_users_code_to_load(self) -> bool:
        classes = {type(obj) for obj, _ in self.named.values()}
        return any(is_users_module(c.__module__) and loads_its_own_way(c) for c in classes)


def examine(
    obj: object,
    param_space: Any = None,
    *,
    repair: bool = False,
    leave: Sequence[str] = (),
    runtime_env: Any = None,
    subject: str = "trainable",
    memory: bool = False,
    is_standard: bool = False,
    is_pickled_next: bool = False,
    sharing: Sharing = shared_memory.when_offloaded,
) -> Examination:
    """Measure `obj` as `measure` does, with `repair` and `leave` applied.

    `is_standard` follows the standard pickler in place of Ray's. `is_pickled_next` says that `obj`
    is really being submitted, so Ray will pickle it next. See `weigh` for why that matters.
    `sharing` is that of the way by which it travels.
    """
    on_ray = not is_standard and (is_pickled_next or bool(param_space) or is_ray_in_use())
    workers = Workers(
        runtime_env, is_pickled_next, subject if on_ray else "worker", on_ray, is_standard
    )
    plan = Plan(workers, repairs=repair, leave=leave)
    with collector.paused(), contextlib.ExitStack() as captures:

        def look() -> Capture:
            reducer = (
                StandardReducer() if is_standard else Reducer(plan if plan.is_wanted else None)
            )
            graph = weigh(obj, None, reducer, is_pickled_next=is_pickled_next)
            return captures.enter_context(
                contextlib.closing(
                    Capture(graph, None, workers, plan.cuts.has if plan.cuts else None)
                )
            )

        code, space = plan.settle(look), None
        if param_space:
            graph = weigh(param_space, ray_tune.stays_on_driver, is_pickled_next=is_pickled_next)
            its_workers = Workers(runtime_env, is_pickled_next, subject, get_it_in_config=True)
            space = Capture(graph, paths.PARAM_SPACE, its_workers)
            captures.callback(space.close)
        advice = advise(code, space)
        is_rays = sharing is shared_memory.by_ray
        is_enclosed = is_rays and plan.is_needed  # we pickle it then, and it loads as a copy
        actual = shared_memory.never if is_enclosed else sharing
        report = _report(code, space, plan, advice, memory, actual)
        shareable = report.root.shared_bytes
        if actual is not shared_memory.under_share:
            shareable = shared_memory.shared_bytes(code, shared_memory.under_share)[code.root]
        if on_ray and (is_rays or (subject in OFFLOADED and sharing is not shared_memory.never)):
            saved = max(shareable - report.root.shared_bytes, 0)
            report = dataclasses.replace(report, share_saves_bytes=saved)
        stored = sharing if sharing is shared_memory.under_share else shared_memory.by_ray
        of_value = functools.partial(examine, repair=repair, leave=leave, sharing=stored)
        report = with_stored(report, code, lambda values: of_value(carrier(values)).report)
        named = _named(code) if is_pickled_next else {}
        return Examination(report, plan, named, advice.on_code, shareable)


def _report(
    trainable: Capture,
    space: Capture | None,
    plan: Plan,
    advice: Advice,
    memory: bool,
    sharing: Sharing,
) -> Report:
    obj = trainable.root.value
    root, entries = freeze(
        trainable, memory_sizes(trainable) if memory else None, _stored_nodes(obj), sharing
    )
    space_root = None
    if space:
        space_root, its_entries = freeze(space, memory_sizes(space) if memory else None)
        entries |= its_entries
    captures = [trainable, space] if space else [trainable]
    report = Report(
        name=name_of(layers(obj)[-1]),
        root=root,
        culprits=find_culprits([root, space_root] if space_root else [root], entries),
        findings=advice.findings,
        param_space=space_root,
        limit_bytes=ray_core.function_size_limit(),
        rebuilt=tuple(plan.rebuilt),
        left_behind=tuple(plan.left_behind),
        notes=(*plan.notes, *advice.notes),
        renamed=renamed(trainable),
        wording=None if trainable.workers.are_rays else wording.NEUTRAL,
    )
    for capture in captures:
        if capture.graph.too_deep is not None:
            path = shorten(printable(str(capture.owner(capture.graph.too_deep).path)), 160)
            raise UnpicklableCaptureError(f"The nesting is too deep to pickle at {path}.", report)
    return report


def _stored_nodes(trainable: object) -> list[Node]:
    summary = "given to tune.with_parameters"
    names = stored_parameters(trainable)
    return [Node(name, "ObjectRef", STORED, 0, 0, 0, summary) for name in names]


def _named(capture: Capture) -> dict[int, tuple[object, str]]:
    graph = capture.graph
    vertices = [*graph.imported, *map(graph.vertices.__getitem__, graph.reductions)]
    objects = ((graph.objects[vertex], capture.owner(vertex)) for vertex in vertices)
    return {id(obj): (obj, str(owner.path)) for obj, owner in objects if _may_fail_to_load(obj)}


def _may_fail_to_load(obj: Any) -> bool:
    """False for what is pickle's own, and for a plain CPU tensor with its empty table of hooks."""
    cls = type(obj)
    if cls is loaded_class("torch.Tensor"):
        return not obj.is_cpu or bool(vars(obj))
    if cls is collections.OrderedDict:
        return bool(obj)
    return cls not in (types.CellType, types.CodeType) and not torch_tensors.is_storage(obj)
