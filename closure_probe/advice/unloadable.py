"""`unloadable`: it pickles, and a worker will fail to load it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from closure_probe.advice import by_hand
from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed, to_act_on
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.sizing.loading import Unloadable, unloadables
from closure_probe.display import shorten


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
    problems = list(unloadables(capture.graph, capture.workers))
    # One cause is one finding, and what cannot be pickled has had its own.
    told = {to_act_on(capture.owner(vertex)) for vertex in capture.graph.failures} - {capture.root}
    causes = set[tuple[Entry, str]]()
    for problem in problems:
        part, obj = capture.owner(problem.vertex), capture.graph.objects[problem.vertex]
        entry = to_act_on(part)
        if entry in told or (entry, problem.module) in causes:
            continue
        causes.add((entry, problem.module))
        if problem.module:
            entry = _needing(part)
            message, fix = _by_name(problem, obj, situation)
            fix = situation.with_switches(fix, entry)
        else:
            message, fix = _by_its_class(problem, type(obj).__name__)
            if part is not entry and part.path.is_within(entry.path):
                message += f" That is at {shorten(str(part.path), 120)}."
            is_own = is_users_module(type(obj).__module__)
            fix = (
                situation.with_switches(fix, entry)
                if is_own
                else by_hand.fix_for(entry, part, obj, situation)
            )
        yield Tip("unloadable", entry, message, fix)


def _needing(part: Entry) -> Entry:
    """The object that needs a module: an instance, and neither its class nor all around it."""
    is_its_class = part.member.binding is not None and part.member.binding.kind == "class"
    return last_typed(part.parent if is_its_class and part.parent else part)


def _by_name(problem: Unloadable, obj: Any, situation: Situation) -> tuple[str, str]:
    """The message and the fix for what a worker cannot import."""
    if problem.cause == "script":
        fix = "Move it into a module that the workers can import"
        if hasattr(type(obj), "cache_info"):
            fix += f", or apply the cache {situation.there}"
        cause = "It is pickled by its name in __main__, and a worker's __main__ is not your script."
        return cause, f"{fix}."
    module = problem.module
    message = (
        f"It is pickled by name, and its module {module!r} is on no import path of a worker's."
    )
    if not situation.route.is_rays:
        return message, "Install the module, or put its folder on the workers' PYTHONPATH."
    return message, (
        "Install the module on the workers, list it in runtime_env's py_modules, or use "
        f"ray.cloudpickle.register_pickle_by_value(sys.modules[{module!r}])."
    )


def _by_its_class(problem: Unloadable, name: str) -> tuple[str, str]:
    """The message, and the fix if the class is the user's to change."""
    if problem.cause == "getattr":
        return (
            f"Loading it fails in {name}.__getattr__, which runs before it is filled in.",
            f'Begin {name}.__getattr__(self, name) with `if name.startswith("__"): '
            "raise AttributeError(name)`.",
        )
    return (
        f"Loading it calls {name}(*args), and {name}.__init__ takes other arguments.",
        f"Have {name}.__init__ pass all of its arguments on to super().__init__, in order.",
    )
