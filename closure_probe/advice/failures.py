"""Findings on what cannot reach a worker, and how to change the code so that it need not."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed, to_act_on
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.pickling import is_open_file, works_only_here
from closure_probe.capture.objects.wrappers import is_class, layers, name_of
from closure_probe.capture.sizing.loading import Cause, Unloadable, unloadables
from closure_probe.compat import torch_code
from closure_probe.compat.names import is_a
from closure_probe.display import counted, shorten
from closure_probe.tree import Finding

# `unpicklable`: locks, files, generators and the like. One cause is one finding.


def unpicklable(capture: Capture, situation: Situation) -> Iterator[Tip | Finding]:
    graph = capture.graph
    causes: dict[Entry, list[int]] = collections.defaultdict(list)
    submodules: dict[Entry, list[int]] = collections.defaultdict(list)
    for vertex in graph.failures:
        owner, obj = capture.owner(vertex), graph.objects[vertex]
        if vertex == graph.too_deep:
            fix = "Keep the items in a flat list, and link them by index."
            yield Tip("unpicklable", owner, _message(capture, owner, [vertex]), fix)
        elif _is_module(obj) and owner.vertex != vertex and to_act_on(owner) is owner:
            for holder in dict.fromkeys(map(capture.owner, graph.holders(vertex))):
                submodules[holder].append(vertex)
        else:
            causes[to_act_on(owner)].append(vertex)
    for function, vertices in submodules.items():
        is_own = is_users_module(getattr(layers(function.value)[-1], "__module__", None))
        if is_own and not is_compiled(function.value):
            yield _submodule(function, [graph.objects[v] for v in vertices], situation)
        else:
            causes.setdefault(to_act_on(function), vertices)
    for entry, vertices in causes.items():
        part, failed = capture.owner(vertices[0]), graph.objects[vertices[0]]
        fix = fix_for(entry, part, failed, situation)
        yield Tip("unpicklable", entry, _message(capture, entry, vertices), fix)


def _message(capture: Capture, entry: Entry, vertices: list[int]) -> str:
    owner, reason = capture.owner(vertices[0]), capture.graph.failures[vertices[0]]
    reason = shorten(reason, 200)
    if entry.vertex == vertices[0]:
        return f"It cannot be pickled: {reason}"
    part = f"a {type(capture.graph.objects[vertices[0]]).__name__}"
    if owner is not entry and owner.path.is_within(entry.path):
        part += f" at {shorten(str(owner.path.relative_to(entry.path)), 80)}"
    more = f", and {counted(len(vertices) - 1, 'other such part')}" if len(vertices) > 1 else ""
    return f"It holds {part}, which cannot be pickled ({reason}){more}."


def _submodule(function: Entry, modules: list[Any], situation: Situation) -> Finding:
    """Cloudpickle sends along each submodule whose name a function's code spells."""
    name = max((module.__name__ for module in modules), key=len)
    user = name_of(layers(function.value)[-1])
    repair = situation.passing(situation.switch("repair"))
    offer = "" if situation.left_by_repair is None else f" Or {repair}."
    return Finding(
        "unpicklable",
        name,
        f"{user} uses it through the global {package_of(name)}, and it cannot be pickled.",
        f"Put `import {package_of(name)}` at the top of {user}'s body."
        + (offer if situation.route.can_enclose else situation.portable_offer(function)),
    )


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), types.ModuleType)


# `unloadable`: it pickles, and a worker will fail to load it.


def unloadable(capture: Capture, situation: Situation) -> Iterator[Tip]:
    problems = list(unloadables(capture.graph, capture.workers))
    # One cause is one finding, and what cannot be pickled has had its own.
    told = {to_act_on(capture.owner(vertex)) for vertex in capture.graph.failures} - {capture.root}
    causes = set[tuple[Entry, str | None]]()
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
                else fix_for(entry, part, obj, situation)
            )
        yield Tip("unloadable", entry, message, fix)


def _needing(part: Entry) -> Entry:
    """The object that needs a module: an instance, and neither its class nor all around it."""
    is_its_class = part.member.binding is not None and part.member.binding.kind == "class"
    return last_typed(part.parent if is_its_class and part.parent else part)


def _by_name(problem: Unloadable, obj: Any, situation: Situation) -> tuple[str, str]:
    """The message and the fix for what a worker cannot import."""
    if problem.cause is Cause.SCRIPT:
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
    if problem.cause is Cause.GETATTR:
        return (
            f"Loading it fails in {name}.__getattr__, which runs before it is filled in.",
            f'Begin {name}.__getattr__(self, name) with `if name.startswith("__"): '
            "raise AttributeError(name)`.",
        )
    return (
        f"Loading it calls {name}(*args), and {name}.__init__ takes other arguments.",
        f"Have {name}.__init__ pass all of its arguments on to super().__init__, in order.",
    )


# How to change the user's own code, so that an object which cannot travel need not.

_NATIVE_DATA = ("xgboost.core.DMatrix", "lightgbm.basic.Dataset")
_SCRIPTED = ("torch.jit.ScriptFunction", "torch.jit.ScriptModule")
_DICT_VIEWS = {
    type(view)
    for empty in (dict[str, int](), collections.OrderedDict[str, int]())
    for view in (empty.keys(), empty.values(), empty.items())
}
_LOADER = "torch.utils.data.DataLoader"


def fix_for(entry: Entry, part: Entry, failed: object, situation: Situation) -> str:
    """The fix for `entry`, which the user holds, where `failed` in its `part` cannot travel."""
    there = situation.there
    above = list(part.lineage())
    inside = above[: above.index(entry) + 1] if entry in above else [entry]
    if any(works_only_here(held.value) for held in inside):
        drop = "" if _is_variable(entry) else f", and set {_names(entry)} to None while it is sent"
        return f"It works only in this process. Use it here, send only its results{drop}."
    if situation.route.pickler != "ray" and _is_code(failed) and _is_users(failed):
        name = str(entry.path) if name_of(failed) == "lambda" else name_of(failed)
        change = _if_replaced(failed) or (
            f"Define {name} at the top level of a module, with def or class."
        )
        return situation.with_switches(change, entry)
    change = (
        _for_its_kind(entry, failed, there)
        or _for_what_a_library_made(entry, [failed, *(held.value for held in inside)], there)
        or _for_anything(entry, there)
    )
    return situation.with_switches(change, entry)


def _if_replaced(code: Any) -> str | None:
    """The fix for a top-level function or class that is no longer the one under its name."""
    module, name = code.__module__, code.__qualname__
    if "<" in name:
        return None
    current = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if current is not None and type(current) is not type(code):
        return f"Send {module}.{name}, which has taken its name, or give the original another."
    return (
        f"Its module {module!r} was loaded twice, or {name} was defined again, and this is the "
        f"earlier one. Load the module once, with `import`, and take {name} from it after that."
    )


def _for_its_kind(entry: Entry, failed: object, there: str) -> str | None:
    obj, path = entry.value, entry.path
    if _is_variable(entry) and (statement := _import_of(entry)):
        return f"Import it {there}: `{statement}`."
    if issubclass(type(obj), types.ModuleType):
        return f"Keep the module's name at {path}, and call importlib.import_module on it {there}."
    if is_a(obj, "torch.Tensor") and not obj.is_leaf:
        return f"Keep {path}.detach() in its place."
    if is_compiled(obj):
        return f"Keep the original function, and call torch.compile on it {there}."
    if any(is_a(obj, name) for name in _SCRIPTED):
        return f"Keep the original of {path}, and call torch.jit.script on it {there}."
    if is_a(obj, _LOADER) and failed is vars(obj).get(torch_code.LOADERS_ITERATOR):
        return f"Make {path} with persistent_workers=False, or make it {there}."
    if any(is_a(obj, name) for name in _NATIVE_DATA):
        kind = type(obj).__name__
        return f"Keep the arrays that {path} is made from, and build the {kind} {there}."
    if type(obj) in _DICT_VIEWS:
        return f"Keep list({path}) in its place."
    if type(obj) is types.GeneratorType:
        return f"Keep a list at {path}, or make the generator {there}."
    if is_a(obj, "h5py.HLObject") and not is_a(obj, "h5py.File"):
        return f"Keep {path}.name in its place, and look that up once the file is open {there}."
    if is_open_file(obj):
        return f"Keep the file's name at {path}, and open it {there} when it is first needed."
    return None


def _import_of(entry: Entry) -> str | None:
    """The statement that gets a module, or a library's global that the user has imported."""
    obj, path = entry.value, entry.path
    if issubclass(type(obj), types.ModuleType):
        parent, _, name = obj.__name__.rpartition(".")
        statement = f"from {parent} import {name}" if parent else f"import {name}"
        return statement if path.root == name else f"{statement} as {path.root}"
    modules = (
        name
        for name, module in sys.modules.copy().items()
        if type(module) is types.ModuleType and vars(module).get(path.root) is obj
    )
    installed = [name for name in modules if not is_users_module(name)]
    return f"from {min(installed, key=len)} import {path.root}" if installed else None


def _for_what_a_library_made(entry: Entry, parts: list[Any], there: str) -> str | None:
    """Name the call that made a closure, a hook or a class. The user cannot move those.

    `parts` lead from what fails up to `entry`. The outermost one that a library made counts.
    """
    made = [part for part in parts if _is_code(part) and "<locals>" in part.__qualname__]
    is_about_it = entry.kind in ("function", "class", "module") or any(
        code is type(entry.value) for code in made
    )
    if not made or not is_about_it or _is_users(made[-1]):
        return None
    package = package_of(made[-1].__module__)
    maker = made[-1].__qualname__.partition(".<locals>")[0].removesuffix(".__init__")
    if any(name.startswith("_") for name in maker.split(".")):
        return f"It comes from inside {package}. Create {entry.path} {there}, and not before."
    return f"It comes from {package}'s {maker}(). Make that call {there}, and not before."


def _for_anything(entry: Entry, there: str) -> str:
    if entry.parent is None:
        return f"Send what {entry.path} is made from, and create it {there}."
    if _is_variable(entry):
        return f"Create {entry.member.path.root} {there}, in place of sending it."
    return f"Set {_names(entry)} to None before submitting, and create it {there}."


def _names(entry: Entry) -> str:
    """Its path and the first few others, since it stays in the pickle under any one of them."""
    others = [path for path in entry.also_at if not path.is_within(entry.path)]
    names = " and ".join(map(str, [entry.path, *others[:3]]))
    return f"{names} and its other names" if len(others) > 3 else names


def is_compiled(obj: object) -> bool:
    return type(obj) is types.FunctionType and torch_code.compiled_parts(obj) is not None


def _is_variable(entry: Entry) -> bool:
    """Whether it is a variable of a function, and so not something to set to None."""
    binding = entry.member.binding
    return binding is not None and binding.kind in ("cell", "global", "argument")


def _is_code(obj: object) -> bool:
    return is_class(obj) or type(obj) is types.FunctionType


def _is_users(code: Any) -> bool:
    return is_users_module(code.__module__)
