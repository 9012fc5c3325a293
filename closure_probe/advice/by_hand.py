"""How to change the user's own code, so that an object which cannot travel need not."""

from __future__ import annotations

import sys
import types
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.capture.naming.entries import Entry
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.handles import is_open_file, works_only_here
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.objects.wrappers import is_class, name_of
from closure_probe.compat import torch_code
from closure_probe.compat.classes import is_a

_NATIVE_DATA = ("xgboost.core.DMatrix", "lightgbm.basic.Dataset")
_SCRIPTED = ("torch.jit.ScriptFunction", "torch.jit.ScriptModule")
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
        by_hand = f"Define {name} at the top level of a module, with def or class."
        return situation.with_switches(by_hand, entry)
    by_hand = _for_its_kind(entry, failed, there)
    by_hand = by_hand or _for_what_a_library_made(
        entry, [failed, *(e.value for e in inside)], there
    )
    return situation.with_switches(by_hand or _for_anything(entry, there), entry)


def _for_its_kind(entry: Entry, failed: object, there: str) -> str:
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
    if type(obj) is types.GeneratorType:
        return f"Keep a list at {path}, or make the generator {there}."
    if is_a(obj, "h5py.HLObject") and not is_a(obj, "h5py.File"):
        return f"Keep {path}.name in its place, and look that up once the file is open {there}."
    if is_open_file(obj):
        return f"Keep the file's name at {path}, and open it {there} when it is first needed."
    return ""


def _import_of(entry: Entry) -> str:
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
    return f"from {min(installed, key=len)} import {path.root}" if installed else ""


def _for_what_a_library_made(entry: Entry, parts: list[Any], there: str) -> str:
    """Name the call that made a closure, a hook or a class. The user cannot move those.

    `parts` lead from what fails up to `entry`. The outermost one that a library made counts.
    """
    made = [part for part in parts if _is_code(part) and "<locals>" in part.__qualname__]
    is_about_it = entry.kind in ("function", "class", "module") or any(
        code is type(entry.value) for code in made
    )
    if not made or not is_about_it or _is_users(made[-1]):
        return ""
    maker, package = (
        made[-1].__qualname__.partition(".<locals>")[0],
        package_of(made[-1].__module__),
    )
    maker = maker.removesuffix(".__init__")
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
