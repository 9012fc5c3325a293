"""Loaders with live workers, compiled and scripted code, and operators."""

from __future__ import annotations

import copy
import io
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.capture.objects.pickling import PROTOCOL
from closure_probe.compat import torch_code
from closure_probe.paths import Step
from closure_probe.repair.deferred import Deferred
from closure_probe.repair.rebuilders.python_objects import Rebuilder
from closure_probe.repair.swaps import Swap, in_reduction


def rebuild_loader(loader: Any) -> tuple[Any, ...] | None:
    """The loader as it was before its first epoch."""
    iterator = vars(loader).get(torch_code.LOADERS_ITERATOR)
    if not torch_code.LOADERS.works() or iterator is None:
        return None
    swap = Swap(Step("attribute", torch_code.LOADERS_ITERATOR), iterator, None)
    return in_reduction(loader.__reduce_ex__(PROTOCOL), [swap])[0]


def rebuild_compiled(compiled: Any) -> tuple[Any, ...] | None:
    """Compile the original again. Torch's own pickle of a module loses some of the options."""
    parts = torch_code.compiled_parts(compiled)
    if parts is None or goes_by_name(compiled):
        return None
    make_compiler, original = parts
    return Deferred(make_compiler), (original,)


def rebuild_script_function(function: Any) -> tuple[Any, ...]:
    """Save it and load it.

    It loads as a module whose `forward` lacks the defaults, so add those.
    """
    parameters = function.schema.arguments
    defaults = {
        each.name: (position, each.default_value)
        for position, each in enumerate(parameters)
        if each.has_default_value()
    }

    def with_defaults(module: Any) -> Any:
        """This travels by value."""

        def call(*args: Any, **kwargs: Any) -> Any:
            missing = {name: value for name, (at, value) in defaults.items() if at >= len(args)}
            return module.forward(*args, **missing | kwargs)

        return call if defaults else module.forward

    return with_defaults, (Deferred(sys.modules["torch"].jit.load, _saved(function)),)


def rebuild_script_module(module: Any) -> tuple[Any, ...]:
    """Save its code, and pickle its tensors apart so that an optimizer still shares them."""
    torch, skeleton = sys.modules["torch"], copy.deepcopy(module)
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    assign = _assigner()
    assign(skeleton, {name: torch.empty(0) for name in tensors})
    return assign, (Deferred(torch.jit.load, _saved(skeleton)), tensors)


def _assigner() -> Callable[[Any, dict[str, Any]], Any]:
    def assign(module: Any, tensors: dict[str, Any]) -> Any:
        """This travels by value."""
        holders = dict(module.named_modules(remove_duplicate=False))
        for name, tensor in tensors.items():
            holder, _, attribute = name.rpartition(".")
            setattr(holders[holder], attribute, tensor)
        return module

    return assign


def _saved(script: Any) -> Deferred:
    sys.modules["torch"].jit.save(script, file := io.BytesIO())
    return Deferred(io.BytesIO, file.getvalue())


def rebuild_operator(operator: object) -> tuple[Any, ...]:
    return pkgutil.resolve_name, (f"torch:ops.{operator}",)


def for_unnamed_classes() -> dict[type, Rebuilder]:
    """The rebuilders for `torch.ops.aten.add` and the like, whose classes have no public name."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    examples = torch.ops.aten.add, torch.ops.aten.add.Tensor
    return dict.fromkeys(map(type, examples), rebuild_operator)


REBUILDERS: dict[str, Rebuilder] = {
    "torch.jit.ScriptFunction": rebuild_script_function,
    "torch.jit.ScriptModule": rebuild_script_module,
    "torch.utils.data.DataLoader": rebuild_loader,
    "types.FunctionType": rebuild_compiled,
    torch_code.COMPILED_MODULE: rebuild_compiled,
}
