"""Measure something that is on its way to workers, and keep what packing it will need."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import types
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.advice import Advice, advise
from closure_probe.advice.culprits import find_culprits
from closure_probe.advice.situation import Situation
from closure_probe.advice.unshared import why_unshared
from closure_probe.capture.naming import shared_memory
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.nodes import freeze, memory_sizes
from closure_probe.capture.naming.shared_memory import Sharing
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import Workers
from closure_probe.capture.objects.pickling import loads_its_own_way, needs_own_pickler
from closure_probe.capture.objects.wrappers import carrier, layers, name_of, stored_parameters
from closure_probe.capture.sizing import collector
from closure_probe.capture.sizing.loading import unloadables
from closure_probe.capture.sizing.reducer import Reducer, SpawnReducer, StandardReducer
from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.capture.sizing.skeleton import (
    FirstPass,
    SkeletonMaker,
    Substitute,
    gaps_for_any_pickler,
    gaps_for_ray,
)
from closure_probe.capture.sizing.totals import weigh
from closure_probe.compat import ray_core, ray_tune, torch_tensors
from closure_probe.compat.names import loaded_class
from closure_probe.display import printable, shorten
from closure_probe.errors import UnpicklableCaptureError
from closure_probe.guards.stored import with_stored
from closure_probe.repair.plan import RepairPlan
from closure_probe.report import Report
from closure_probe.routes import PARAMETER, PORTABLE, Route
from closure_probe.settings import Settings
from closure_probe.tree import STORED, Finding, Node, Wording

_WORTH_MAPPING = 2**16
_SHARED = (
    "Ray keeps it in the object store, and the workers on a node share its tensors and arrays."
)


class Examination(NamedTuple):
    """A report, with what packing the object will need. Unlike a report, it holds live objects."""

    report: Report
    plan: RepairPlan
    first_pass: FirstPass
    named: dict[int, tuple[object, str]]
    """By `id`, the objects that could fail to load, each with its path."""
    findings_on_code: tuple[Finding, ...]
    """The report's findings, without those on the search space and on stored data."""
    is_shared: bool = False
    """Whether `share=True` has workers map it, where Ray stores it by itself."""
    repair_would_do: bool = False
    """Whether `repair=True` is to be offered for what cannot be pickled."""
    unmeasured: str | None = None
    """The report's note on the objects whose pickling code was not run, if there are any."""

    @property
    def runs_users_code_to_load(self) -> bool:
        classes = {type(obj) for obj, _ in self.named.values()}
        return any(is_users_module(c.__module__) and loads_its_own_way(c) for c in classes)


def examine(
    obj: object,
    route: Route,
    settings: Settings | None = None,
    param_space: Any = None,
    *,
    memory: bool = False,
    first_pass: FirstPass | None = None,
    record: Reductions | None = None,
) -> Examination:
    """Measure `obj` on its `route`, with the budget, repairs and `leave` that apply there.

    `first_pass` is given if `obj` is really being submitted, and gains our one pickle of it. Under
    a guard's `settings`, what only comes with `obj`, such as `param_space`, is then measured
    without running the user's pickling code. Without a first pass, a `record` can be given to go on
    with.
    """
    record = first_pass.record if first_pass else record or Reductions()
    with record.applied():
        return _examine(obj, route, settings, param_space, record, memory, first_pass)


def _examine(
    obj: object,
    route: Route,
    settings: Settings | None,
    param_space: Any,
    record: Reductions,
    memory: bool = False,
    first_pass: FirstPass | None = None,
) -> Examination:
    applied = settings if settings and route.can_enclose else Settings()
    is_pickled_next = first_pass is not None
    with collector.paused(), contextlib.ExitStack() as captures:
        settled = functools.partial(_settled, captures=captures, is_pickled_next=is_pickled_next)
        (plan, code), space = settled(obj, route, applied, first_pass=first_pass), None
        if is_pickled_next and settings:
            record.close()
        if param_space:
            graph = weigh(param_space, ray_tune.stays_on_driver, is_pickled_next=is_pickled_next)
            space = Capture(graph, paths.PARAM_SPACE, Workers(route.runtime_env, is_pickled_next))
            captures.callback(space.close)

        def try_repair() -> list[object] | None:
            """Where our pickle cannot take the place of Ray's, try what `portable` would do."""
            way = route if route.can_enclose else PORTABLE
            repairing = dataclasses.replace(applied, repair=True)
            with contextlib.suppress(UnpicklableCaptureError):  # a repair of the user's has failed
                if space and not _travels(space):
                    plan, capture = settled(carrier({"space": param_space}), way, repairing)
                    if plan.left or not _travels(capture):
                        return None
                plan, capture = settled(obj, way, repairing)
                return plan.left if _travels(capture) else None
            return None

        situation = Situation(route, settings, code, try_repair)
        advice = advise(situation, space)
        report, is_shared = _report(situation, space, plan, advice, memory)

        stored = dataclasses.replace(PARAMETER, can_enclose=route.can_enclose, runs_in=route.code)
        report = with_stored(
            report, code, lambda v: _examine(carrier(v), stored, settings, None, record).report
        )
        if unmeasured := _unmeasured(record, code, space):
            report = dataclasses.replace(report, notes=(*report.notes, unmeasured))
        if not situation.may_share:
            report = dataclasses.replace(report, share_saves_bytes=0)
        named = _named(code) if is_pickled_next else {}
        is_stuck = bool(code.graph.failures or (space and space.graph.failures))
        would_do = is_stuck and route.can_enclose and situation.left_by_repair is not None
        sent = first_pass or FirstPass(record)
        return Examination(
            report, plan, sent, named, advice.on_code, is_shared, would_do, unmeasured
        )


def _settled(
    obj: object,
    route: Route,
    settings: Settings,
    captures: contextlib.ExitStack,
    is_pickled_next: bool,
    first_pass: FirstPass | None = None,
) -> tuple[RepairPlan, Capture]:
    """The plan for `obj`, and its capture under that plan. `captures` gets each to close."""
    workers = Workers(route.runtime_env, is_pickled_next, route.pickler != "ray")
    plan = RepairPlan(workers, repairs=settings.repair, leave=settings.leave)
    omit = (lambda part: needs_own_pickler(type(part))) if route.is_nested else None

    skeleton = length = None
    if first_pass and first_pass.record.is_open:
        with contextlib.suppress(Exception):  # measuring finds the same, and where it is
            maker = skeleton_maker(route, settings, plan)
            skeleton = maker.make(obj, first_pass.record, has_landmarks=not route.is_nested)
    if skeleton and not skeleton.gaps and not plan.is_wanted:
        length = skeleton.length

    def look() -> Capture:
        reducer = _reducer(route, plan)
        graph = weigh(obj, omit, reducer, is_pickled_next=is_pickled_next, length=length)
        capture = Capture(graph, None, workers, plan.cuts.has if plan.cuts else None)
        return captures.enter_context(contextlib.closing(capture))

    capture = plan.settle(look)
    if first_pass and not plan.is_needed:
        first_pass.skeleton = skeleton
    return plan, capture


def skeleton_maker(
    route: Route, settings: Settings, plan: RepairPlan, substitute: Substitute | None = None
) -> SkeletonMaker:
    """What pickles an object that is to be sent on `route`."""
    gaps = gaps_for_any_pickler if route.is_nested else gaps_for_ray(shares_small=settings.share)
    return SkeletonMaker(gaps, plan, substitute)


def _unmeasured(record: Reductions, code: Capture, space: Capture | None) -> str | None:
    """The note on the objects whose pickling code could not be run."""
    captures = [capture for capture in (code, space) if capture]
    guessed = list(record.guessed.values())
    entries = (capture.entry_of(obj) for obj in guessed for capture in captures)
    names = [str(entry.path) for entry in entries if entry] or [
        f"a {type(o).__name__}" for o in guessed
    ]
    if not names:
        return None
    more = f" and {len(guessed) - 1:,} more" if len(guessed) > 1 else ""
    return (
        f"Not measured: {names[0]}{more}. That would run its own pickling code once more than Ray "
        "does. closure_probe.measure() runs it."
    )


def _reducer(route: Route, plan: RepairPlan) -> Reducer:
    if route.pickler == "ray":
        return Reducer(plan if plan.is_wanted else None)
    return StandardReducer() if route.pickler == "pickle" else SpawnReducer()


def _travels(capture: Capture) -> bool:
    return not capture.graph.failures and not any(unloadables(capture.graph, capture.workers))


def _report(
    situation: Situation, space: Capture | None, plan: RepairPlan, advice: Advice, memory: bool
) -> tuple[Report, bool]:
    """The report without stored data, and `Examination.is_shared`."""
    code, route, settings = situation.code, situation.route, situation.settings
    obj, sharing = code.root.value, _sharing(route, settings or Settings(), plan)
    root, entries = freeze(
        code, memory_sizes(code) if memory else None, _stored_nodes(obj), sharing
    )
    space_root = None
    if space:
        space_root, its_entries = freeze(space, memory_sizes(space) if memory else None)
        entries |= its_entries
    shareable = root.shared_bytes
    if sharing is not shared_memory.under_share:
        shareable = shared_memory.shared_bytes(code, shared_memory.under_share)[code.root]
    culprits = find_culprits([root, space_root] if space_root else [root], entries)
    copied = [entries[id(n)] for n in culprits if id(n) in entries and n.shared_bytes < n.bytes / 2]
    maps = route.maps and route.can_offload
    may_share = bool(settings and settings.share) and route.is_stored and route.can_enclose
    is_shared = may_share and shareable >= _WORTH_MAPPING
    context = _SHARED if is_shared else route.context
    budget = settings.budget_bytes if settings else None
    report = Report(
        name=name_of(layers(obj)[-1]),
        root=root,
        culprits=culprits,
        findings=advice.findings,
        param_space=space_root,
        limit_bytes=ray_core.function_size_limit(),
        budget_bytes=min(budget, route.limit.safe_bytes) if budget and route.limit else budget,
        accepted_bytes=route.limit.safe_bytes if route.limit else None,
        remaining_bytes=advice.remaining_bytes,
        subject=route.subject,
        wording=Wording(context, situation.remedy(), maps, why_unshared(code, copied, sharing)),
        rebuilt=tuple(plan.rebuilt),
        left_behind=tuple(plan.left_behind),
        notes=(*plan.notes, *advice.notes),
        share_saves_bytes=max(shareable - root.shared_bytes, 0) if maps or route.is_stored else 0,
    )
    for capture in filter(None, (code, space)):
        if capture.graph.too_deep is not None:
            path = shorten(printable(str(capture.owner(capture.graph.too_deep).path)), 160)
            raise UnpicklableCaptureError(f"The nesting is too deep to pickle at {path}.", report)
    return report, is_shared


def _sharing(route: Route, settings: Settings, plan: RepairPlan) -> Sharing:
    if settings.share and route.can_enclose:
        return shared_memory.under_share
    if route.is_stored:  # what we pickle in Ray's place loads as a copy
        return shared_memory.never if plan.is_needed else shared_memory.by_ray
    return shared_memory.when_offloaded if settings.copy_on_write else shared_memory.never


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
