"""`unloadable`: it pickles, and a worker will fail to load it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import to_act_on
from closure_probe.capture.sizing.loading import Unloadable, unloadables
from closure_probe.tree import Finding


def find(capture: Capture, situation: Situation) -> Iterator[Finding]:
    problems = list(unloadables(capture.graph, capture.workers))
    # One cause is one finding, and what cannot be pickled has had its own.
    told = {to_act_on(capture.owner(vertex)) for vertex in capture.graph.failures} - {capture.root}
    for problem in problems:
        entry, obj = capture.owner(problem.vertex), capture.graph.objects[problem.vertex]
        entry = to_act_on(entry)
        if entry not in told:
            told.add(entry)
            message, by_hand = _explained(problem, obj, entry, situation)
            fix = situation.with_switches(by_hand, entry)
            yield Finding("unloadable", str(entry.path), message, fix)


def _explained(
    problem: Unloadable, obj: Any, entry: Entry, situation: Situation
) -> tuple[str, str]:
    """The message, and the fix by hand."""
    name = type(obj).__name__
    if problem.cause == "module":
        return (
            f"It is pickled by name, and its module {problem.module!r} is on no import path of a "
            "worker's.",
            "Install the module on the workers, list it in runtime_env's py_modules, or use "
            f"ray.cloudpickle.register_pickle_by_value(sys.modules[{problem.module!r}])."
            if situation.route.is_rays
            else "Install the module, or put its folder on the workers' PYTHONPATH.",
        )
    if problem.cause == "script":
        fix = "Move it into a module that the workers can import"
        if hasattr(type(obj), "cache_info"):
            fix += f", or apply the cache {situation.there}"
        cause = "It is pickled by its name in __main__, and a worker's __main__ is not your script."
        return cause, f"{fix}."
    fix = f"Create {entry.path} {situation.there}."
    if problem.cause == "getattr":
        return f"Loading it fails in {name}.__getattr__, which runs before it is filled in.", fix
    return f"Loading it calls {name}(*args), and {name}.__init__ takes other arguments.", fix
