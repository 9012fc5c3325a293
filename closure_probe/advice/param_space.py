"""`param-space`: a heavy value that Ray copies into every trial's config and results."""

from __future__ import annotations

from collections.abc import Iterator

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.compat import ray_tune
from closure_probe.sizes import format_size

CODE = "param-space"

HEAVY_BYTES = 10**6

_FOR_OPTIONS = "Search over names, and look the value up in a dict given to tune.with_parameters."
_FOR_CONSTANTS = (
    "Take it out of the config, and pass it as an argument given to tune.with_parameters."
)


def find(space: Capture, situation: Situation) -> Iterator[Tip]:
    pending = [space.root]
    for entry in pending:
        if entry.bytes < HEAVY_BYTES:
            continue
        if (options := _options(entry)) is not None:
            for option in options.children:
                if option.bytes >= HEAVY_BYTES:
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
    heavy = [child for child in entry.children if child.bytes >= HEAVY_BYTES]
    if type(entry.value) is dict:
        return bool(heavy)
    return any(child.kind == "container" or _options(child) for child in heavy)


def _finding(entry: Entry, fix: str, situation: Situation) -> Tip:
    message = f"Ray copies its {format_size(entry.bytes)} into trials' configs and every result."
    if switches := situation.config_switches():
        fix += f" Or {situation.passing(switches)}, which moves it for you."
    return Tip(CODE, entry, message, fix, entry.bytes)
