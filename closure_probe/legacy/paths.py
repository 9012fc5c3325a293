"""The paths that release 0.1.0 spelled differently. Budgets and baselines still have them."""

from __future__ import annotations

from closure_probe import paths
from closure_probe.capture.naming.entries import Capture, Entry, VariableNames
from closure_probe.capture.objects.wrappers import is_code, layers
from closure_probe.compat.classes import is_a
from closure_probe.paths import Path


def renamed(capture: Capture) -> tuple[tuple[str, str], ...]:
    """How that release began some of a capture's paths, each with how they begin now."""
    names, pairs = VariableNames(), []
    for entry in capture.entries:
        if entry.member.path.root and (old := names.unique(_former_variable(entry))) != entry.path:
            pairs.append((old, entry.path))
        if entry.kind in ("frame", "column") and _is_polars(entry.value):  # its data was its state
            pairs.append((entry.path / paths.pickled(".__getstate__()"), entry.path))
    return tuple((str(old), str(new)) for old, new in pairs)


def _former_variable(entry: Entry) -> Path:
    """A decorator's variables went by its wrapper's name, and not by the decorated function's."""
    member, holder = entry.member, entry.parent
    if holder is None or member.function is None or member.path.steps:
        return member.path
    if any(layer is member.function for layer in layers(holder.value)[:-1]):
        return member.path._replace(scope=member.function.__code__.co_name)
    is_helper = holder.parent is not None and is_code(holder.value)
    return member.path._replace(scope=holder.scope) if is_helper else member.path


def _is_polars(obj: object) -> bool:
    return is_a(obj, "polars.DataFrame") or is_a(obj, "polars.Series")
