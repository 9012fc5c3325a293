"""How to pickle loaders, and compiled and scripted code. `torch_code.py` lists its private names.

These are reducers as `worker/rebuilding.py` describes them, and they travel to workers.
"""

import copy
import io
import pickle
import types
import weakref
from typing import Any

from closure_probe.shipping import shipped

_FRONTED = "_actual_script_module"  # a traced module is a second object in front of the first
_OWN = ("_c", "_parameters", "_buffers", "_modules", "_concrete_type")
_PLAIN = (type(None), bool, int, float, complex, str)


def _torch() -> Any:
    import torch

    return torch


@shipped
def reduce_loader(loader: Any) -> Any:
    _, args, state, *_ = loader.__reduce_ex__(5)
    return new_object, args, {**state, "_iterator": None}


@shipped
def new_object(cls: Any, *args: Any) -> Any:
    return cls.__new__(cls, *args)


class Function:
    """Stands for a compiled or scripted function. Pickle would not ask us about a real one."""

    __slots__ = ("__dict__", "__weakref__", "made_by", "real")

    def __init__(self, real: Any, *made_by: Any) -> None:
        self.real, self.made_by = real, made_by

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.real(*args, **kwargs)

    def __get__(self, obj: object, cls: object = None) -> Any:
        is_bound = obj is not None and self.made_by[0] is compile_again
        return types.MethodType(self, obj) if is_bound else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


@shipped
def reduce_function(function: Function) -> Any:
    return *function.made_by, vars(function).copy()


@shipped
def compile_again(make_compiler: Any, original: Any) -> Function:
    return Function(make_compiler()(original), compile_again, (make_compiler, original))


@shipped
def load_function(saved: bytes, name: str, defaults: dict[str, tuple[int, Any]]) -> Function:
    # It loads as a module, whose `forward` is the function without its defaults.
    forward = _torch().jit.load(io.BytesIO(saved)).forward

    def call(*args: Any, **kwargs: Any) -> Any:
        missing = {name: value for name, (at, value) in defaults.items() if at >= len(args)}
        return forward(*args, **missing | kwargs)

    vars(call).update(name=name, code=forward.code, graph=forward.graph)
    call.__name__ = call.__qualname__ = name
    return Function(call, load_function, (saved, name, defaults))


class ScriptReducer:
    """The reducer for the scripted modules of one pickle.

    A scripted module is a tree of C++ modules, each with a Python object in front of it. The C++
    tree is saved once, without its tensors. Each Python object is then pickled like any other: it
    takes its place in the loaded tree, and its state has its attributes, its children, and the
    values in its C++ slots. So pickle's memo keeps all that is shared, as between a model and its
    optimizer.
    """

    def __init__(self) -> None:
        self.homes: Any = weakref.WeakKeyDictionary()
        """For each module, its saved tree and its path there."""

    def __call__(self, module: Any) -> Any:
        attributes = {k: v for k, v in vars(module).items() if not _comes_with_code(v)}
        methods = {}
        for name, value in attributes.copy().items():
            if type(value) is types.MethodType and value.__self__ is module:
                methods[name] = attributes.pop(name).__func__
        if _FRONTED in attributes:
            return new_front, (type(module),), (attributes, methods, None)
        if module not in self.homes:
            self._save(module)
        inside = types.SimpleNamespace(slots=_slots(module), children=dict(module._modules.items()))
        attributes = {name: value for name, value in attributes.items() if name not in _OWN}
        return new_script_module, (self, *self.homes[module]), (attributes, methods, inside)

    def __reduce__(self) -> Any:
        return shipped(ScriptReducer), ()

    def _save(self, root: Any) -> None:
        modules = list(_walk(root))
        homes = [self.homes[module] for _, module in modules if module in self.homes]
        if {id(tree) for tree, _ in homes} != {id(tree) for tree, path in homes if not path}:
            raise pickle.PicklingError("it shares a submodule with another scripted module")
        for _, copied in _walk(skeleton := copy.deepcopy(root)):
            if not copied._c._has_method("__getstate__"):
                for name, value in _slots(copied).items():
                    setattr(copied, name, _without_data(value))
        tree = {"saved": skeleton.save_to_buffer()}
        self.homes.update((module, (tree, path)) for path, module in reversed(modules))


@shipped
def new_front(cls: Any) -> Any:
    return _awaiting_state(object.__new__(cls))


@shipped
def new_script_module(reducer: ScriptReducer, tree: dict[str, Any], path: tuple[str, ...]) -> Any:
    if "modules" not in tree:
        loaded = _torch().jit.load(io.BytesIO(tree["saved"]))
        tree.update(modules=dict(_walk(loaded)), to_pickle=tree.copy())
    reducer.homes[module := tree["modules"][path]] = tree["to_pickle"], path
    return _awaiting_state(module)


def _awaiting_state(module: Any) -> Any:
    def set_state(state: Any) -> None:
        attributes, methods, inside = state
        del vars(module)["__setstate__"]
        vars(module).update(attributes)
        vars(module).update({name: types.MethodType(f, module) for name, f in methods.items()})
        if inside:
            for name, value in (inside.slots | inside.children).items():
                setattr(module, name, value)

    vars(module)["__setstate__"] = set_state
    return module


def _walk(module: Any, path: tuple[str, ...] = ()) -> Any:
    module = vars(module).get(_FRONTED, module)
    yield path, module
    for name, child in module._modules.items():
        yield from _walk(child, (*path, name))


def _slots(module: Any) -> dict[str, Any]:
    """The values in a module's slots that pickle can carry. The others are in the saved tree."""
    torch, slots = _torch(), {}
    for name, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes"]:
        if all(isinstance(leaf, (*_PLAIN, torch.Tensor, torch.device)) for leaf in _leaves(value)):
            slots[name] = value
        elif any(
            map(torch.is_tensor, _leaves([getattr(v, "__dict__", {}) for v in _leaves(value)]))
        ):
            raise pickle.PicklingError(f"its {name} has tensors inside a TorchScript class")
    return slots


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in _leaves(item)]
    return [value]


def _without_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_data, value))
    return _torch().empty(0, device="cpu") if _torch().is_tensor(value) else value


def _comes_with_code(value: Any) -> bool:
    """Whether `value` is a scripted method, property or hook, which the saved tree has."""
    torch = _torch()
    hooks = value.values() if isinstance(value, dict) else ()
    is_scripted = any(type(hook) is torch.jit.ScriptFunction for hook in hooks)
    return is_scripted or type(value) in (torch.ScriptMethod, property)
