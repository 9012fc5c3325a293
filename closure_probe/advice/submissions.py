"""Findings on the way that code is sent, which its pickle's size does not show."""

from __future__ import annotations

import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import DETACHED_OWNER, Situation
from closure_probe.advice.tips import Tip
from closure_probe.bytecode import global_names
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import changed_since_import
from closure_probe.capture.objects.wrappers import call_method, is_class, layers
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.compat import ray_store, ray_tune, torch_tensors
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

# `param-space`: a heavy value that Ray copies into every trial's config and results.

PARAM_SPACE_CODE = "param-space"

HEAVY_CONFIG_BYTES = 10**6

_FOR_OPTIONS = "Search over names, and look the value up in a dict given to tune.with_parameters."
_FOR_CONSTANTS = (
    "Take it out of the config, and pass it as an argument given to tune.with_parameters."
)


def heavy_config_values(space: Capture, situation: Situation) -> Iterator[Tip]:
    pending = [space.root]
    for entry in pending:
        if entry.bytes < HEAVY_CONFIG_BYTES:
            continue
        if (options := _options(entry)) is not None:
            for option in options.children:
                if option.bytes >= HEAVY_CONFIG_BYTES:
                    yield _finding(option, _FOR_OPTIONS, situation)
        elif entry is space.root or _is_section(entry):
            pending.extend(entry.children)
        else:
            yield _finding(entry, _FOR_CONSTANTS, situation)


def _options(entry: Entry) -> Entry | None:
    """The list inside a `grid_search` or `choice`."""
    name = "categories" if ray_tune.is_choice(entry.value) else "grid_search"
    return next((child for child in entry.children if child.path.key == name), None)


def _is_section(entry: Entry) -> bool:
    """Whether a container is part of the config's structure, and not one heavy value."""
    if entry.kind != "container":
        return False
    heavy = [child for child in entry.children if child.bytes >= HEAVY_CONFIG_BYTES]
    if type(entry.value) is dict:
        return bool(heavy)
    return any(child.kind == "container" or _options(child) for child in heavy)


def _finding(entry: Entry, fix: str, situation: Situation) -> Tip:
    message = f"Ray copies its {format_size(entry.bytes)} into trials' configs and every result."
    if switches := situation.config_switches():
        fix += f" Or {situation.passing(switches)}, which moves it for you."
    return Tip(PARAM_SPACE_CODE, entry, message, fix, entry.bytes)


# `owned-reference`: code that outlives this process captures a reference that does not.

OWNED_REFERENCE_CODE = "owned-reference"


def owned_references(capture: Capture, situation: Situation) -> Iterator[Tip]:
    if not situation.route.outlives_process:
        return
    owned = [last_typed(entry) for entry in capture.entries if ray_store.is_owned_here(entry.value)]
    if owned:
        others = f" That is also true of {len(owned) - 1:,} more." if len(owned) > 1 else ""
        yield Tip(
            OWNED_REFERENCE_CODE,
            owned[0],
            "Its data is lost when this process ends, and whatever starts after that gets "
            f"OwnerDiedError.{others}",
            f"Load the data {situation.there}, or {DETACHED_OWNER}.",
        )


# `module-global`: code that travels by name gets its globals from a fresh import.

_HEAVY_BYTES = 10**6
_SAMPLE = 1000


def module_globals(capture: Capture, situation: Situation) -> Iterator[Finding]:
    functions = [f for f in _entry_points(capture) if _goes_by_name(f, capture)]
    if not functions:
        return
    scope = functions[0].__globals__
    changed = changed_since_import(sys.modules[scope["__name__"]])
    module, route = scope["__name__"], situation.route
    for name in data_read_by(functions):
        size = _about_the_size(scope[name])
        if name in changed:
            message = "It has changed since the import, and workers will not see that: they import"
        elif size >= _HEAVY_BYTES:
            message = f"Each worker builds its {format_size(size)} anew, as it imports"
        else:
            continue
        yield Finding(
            "module-global",
            f"{module}.{name}",
            f"{message} {module} to get the {route.code}.",
            f"Make {name} a parameter, and pass the value with {route.argument}.",
            size if size >= _HEAVY_BYTES else 0,
        )


def _about_the_size(value: Any) -> int:
    """Estimate a long container from its first items. Ray never pickles it, so nor should we."""
    if type(value) in (list, tuple, set, dict) and len(value) > _SAMPLE:
        first = list(itertools.islice(value.items() if type(value) is dict else value, _SAMPLE))
        return (pickled_size(first) or 0) * len(value) // _SAMPLE
    return pickled_size(value) or 0


def _entry_points(capture: Capture) -> list[types.FunctionType]:
    code = layers(capture.root.value)[-1]
    candidates = vars(code).values() if is_class(code) else [call_method(code) or code]
    return [candidate for candidate in candidates if type(candidate) is types.FunctionType]


def _goes_by_name(function: types.FunctionType, capture: Capture) -> bool:
    module = function.__globals__.get("__name__")
    is_own = module in sys.modules and module != "__main__" and is_users_module(module)
    return (
        is_own and "<locals>" not in function.__qualname__ and not capture.graph.by_value(function)
    )


def data_read_by(functions: list[types.FunctionType]) -> Iterator[str]:
    """The globals other than code that `functions` read, and their helpers in the same module."""
    scope, seen = functions[0].__globals__, set()
    for function in (pending := functions.copy()):
        for name in global_names(function.__code__):
            if name in scope and name not in seen:
                seen.add(name)
                value = layers(scope[name])[-1]
                if type(value) is types.FunctionType:
                    if value.__globals__ is scope:
                        pending.append(value)
                elif not is_class(value) and not issubclass(type(value), types.ModuleType):
                    yield name


# Notes on where what is sent differs from the pickle that was measured.


def caveats(capture: Capture, situation: Situation) -> Iterator[str]:
    classes = {type(entry.value): entry for entry in reversed(capture.entries)}
    if situation.route.pickler == "multiprocessing":
        if any(map(torch_tensors.is_storage, capture.graph.objects)):
            yield "Its tensors go through shared memory, so only a handle is counted for each."
        if entry := next((e for cls, e in classes.items() if _is_inherited_only(cls)), None):
            yield f"{entry.path} can be given to a process as it starts, but not to a pool's task."
    if entry := next((e for cls, e in classes.items() if hasattr(cls, "__dask_graph__")), None):
        yield (
            f"{entry.path} is a Dask collection, and its graph is measured as it stands. Dask "
            "optimizes a graph before it sends it, so what it sends can differ."
        )


def _is_inherited_only(cls: type) -> bool:
    return cls.__module__ in ("multiprocessing.queues", "multiprocessing.synchronize")
