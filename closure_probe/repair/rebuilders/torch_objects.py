"""Loaders with live workers, compiled and scripted code, operators, and `torch.backends`."""

from __future__ import annotations

import contextlib
import io
import operator
import sys
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.objects.describers.torch_objects import storages_of
from closure_probe.capture.objects.importable import goes_by_name
from closure_probe.capture.objects.pickling import pickles_its_own_way
from closure_probe.capture.sizing.graph import Graph
from closure_probe.compat import torch_code, torch_reducers
from closure_probe.compat.names import is_a
from closure_probe.repair.rebuilders.rule import Rule
from closure_probe.worker import rebuilding

_DEFAULT_FLAGS = {
    "cuda.matmul.allow_tf32": False,
    "cudnn.allow_tf32": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "cudnn.enabled": True,
    "mkldnn.deterministic": False,
    "mkldnn.enabled": True,
}


def if_flags_changed(module: Any, graph: Graph) -> str | None:
    changed = []
    for flag, default in _DEFAULT_FLAGS.items():
        if f"torch.backends.{flag}".startswith(f"{module.__name__}."):
            with contextlib.suppress(AttributeError, RuntimeError):  # torch may refuse to tell
                if operator.attrgetter(flag)(sys.modules["torch.backends"]) != default:
                    changed.append(f"{flag} = {not default}")
    return f"has the worker's own flags, without your {', '.join(changed)}" if changed else None


def _has_workers(loader: Any) -> bool:
    is_plain = torch_code.LOADERS.works() and not pickles_its_own_way(type(loader))
    return is_plain and vars(loader).get(torch_code.LOADERS_ITERATOR) is not None


def _is_shuffled(loader: Any) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.batch_sampler or loader.sampler)
    is_in_order = is_a(sampler, "torch.utils.data.SequentialSampler")
    return not is_in_order and not is_a(loader.dataset, "torch.utils.data.IterableDataset")


def _without_workers(loader: Any) -> tuple[Any, ...]:
    """Reduce a loader so that starting its workers again shifts no random numbers.

    New workers draw a seed, and live ones do not. From torch's default generator, that draw would
    change all that follows, such as dropout. So the loader gets a generator of its own.
    """
    make, args, state = torch_reducers.reduce_loader(loader)
    if loader.generator is None and not _is_shuffled(loader):
        torch = sys.modules["torch"]
        state["generator"] = torch.Generator().manual_seed(torch.initial_seed())
    return make, args, state


def _if_shuffled(loader: Any, graph: Graph) -> str | None:
    said = "starts new workers, so its next shuffle differs from the one that yours would make"
    return said if _is_shuffled(loader) else None


def _compiled(compiled: Any) -> tuple[Any, ...]:
    """Compile the original again, and keep the attributes that the user has set."""
    parts = torch_code.compiled_parts(compiled)
    assert parts is not None
    make_compiler, original = parts
    torchs = vars(make_compiler()(original)).keys() - getattr(original, "__dict__", {}).keys()
    return (
        torch_reducers.compile_again,
        parts,
        {k: v for k, v in vars(compiled).items() if k not in torchs},
    )


def _scripted(function: Any) -> tuple[Any, ...]:
    sys.modules["torch"].jit.save(function, file := io.BytesIO())
    defaults = {
        argument.name: (position, argument.default_value)
        for position, argument in enumerate(function.schema.arguments)
        if argument.has_default_value()
    }
    attributes = {k: v for k, v in vars(function).items() if not k.startswith("__")}
    attributes = {k: v for k, v in attributes.items() if "torchdynamo" not in k}
    return torch_reducers.load_function, (file.getvalue(), function.name, defaults), attributes


def _if_constant_is_shared(script: Any, graph: Graph) -> str | None:
    """Tracing makes a constant of any tensor that is no argument, parameter or buffer."""
    if constants := set(_constants_of(script)) - {0}:
        tensors = (obj for obj in graph.objects if is_a(obj, "torch.Tensor"))
        if not constants.isdisjoint(
            s.data_ptr() for tensor in tensors for s in storages_of(tensor)
        ):
            return "has its own copy of a tensor that it was traced with, and sees no change to it"
    return None


def _constants_of(script: Any) -> Iterator[int]:
    with contextlib.suppress(AttributeError, RuntimeError):  # a module need not have a `forward`
        code = script.graph
        for node in code.findAllNodes("prim::Constant"):
            if node.output().type().kind() == "TensorType":
                yield from (storage.data_ptr() for storage in storages_of(node.output().toIValue()))


def for_unnamed_classes() -> dict[type, Rule]:
    """The rules for `torch.ops.aten.add` and the like, whose classes have no public name."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    examples = torch.ops.aten.add, torch.ops.aten.add.Tensor
    return dict.fromkeys(map(type, examples), Rule(rebuilding.reduce_operator))


SCRIPT_MODULE = Rule(
    torch_reducers.ScriptReducer,
    applies=lambda module: torch_code.SCRIPTED.works(),
    difference=_if_constant_is_shared,
)

RULES: dict[str, Rule] = {
    "torch.jit.ScriptFunction": Rule(
        torch_reducers.reduce_function, first=_scripted, difference=_if_constant_is_shared
    ),
    "torch.jit.ScriptModule": SCRIPT_MODULE,
    "torch.utils.data.DataLoader": Rule(
        torch_reducers.reduce_loader,
        _has_workers,
        first=_without_workers,
        difference=_if_shuffled,
        is_always_needed=True,
    ),
    torch_code.COMPILED_MODULE: Rule(
        applies=torch_code.has_own_hooks,
        difference=lambda *_: (
            "lacks the hooks that were added after torch.compile, as on plain Ray"
        ),
        is_always_needed=True,
    ),
    "types.FunctionType": Rule(
        torch_reducers.reduce_function,
        applies=lambda code: torch_code.compiled_parts(code) and not goes_by_name(code),
        first=_compiled,
    ),
}
