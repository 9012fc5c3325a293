"""What compiled and scripted code and a loader keep to themselves, and rebuilding them needs.

A compiled function has no public way back to its original, or to its options. A scripted module has
no public list of its slots. `torch_reducers.py` uses some of these names.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from closure_probe.compat.names import Feature, is_a

_FRAME = "torch._dynamo.eval_frame"
COMPILED_MODULE = f"{_FRAME}.OptimizedModule"
LOADERS_ITERATOR = "_iterator"

COMPILED = Feature(
    "rebuild a compiled function",
    (
        f"{_FRAME}:OptimizeContext",
        f"{_FRAME}:OptimizedModule",
        f"{_FRAME}:_TorchDynamoContext.__call__@_torchdynamo_orig_callable",
        f"{_FRAME}:_TorchDynamoContext.__init__@_dynamic",
        f"{_FRAME}:_TorchDynamoContext.__init__@fullgraph",
        "torch._dynamo.convert_frame:CatchErrorsWrapper.__init__@_torchdynamo_orig_backend",
        "torch._dynamo:optimize",
    ),
)
LOADERS = Feature(
    "rebuild a DataLoader whose workers are running",
    (f"torch.utils.data:DataLoader.__iter__@{LOADERS_ITERATOR}",),
)
SCRIPTED = Feature(
    "rebuild a scripted module",
    (
        "torch.jit:ScriptModule.__getattr__@_actual_script_module",
        "torch.jit:RecursiveScriptModule.__init__@_c",
        "torch.jit:RecursiveScriptModule.__setattr__@_concrete_type",
        "torch:_C.ScriptModule._has_method",
        "torch:_C._jit_debug_module_iterators",
    ),
)
NAMES = (*COMPILED.names, *LOADERS.names, *SCRIPTED.names)

# Options that only some releases have, under the private names that they have there.
_NEWER_OPTIONS = {"recompile_limit": "_recompile_limit", "shapes_spec": "_shapes_spec"}


def compiled_parts(compiled: Any) -> tuple[Callable[[], Any], Any] | None:
    """Take apart a compiled function, or return None if it is any other function.

    The parts are a function that makes a compiler with the same options, and the original.
    """
    variables = compiled.__code__.co_freevars
    if compiled.__globals__.get("__name__") != _FRAME or "self" not in variables:
        return None
    if not COMPILED.works():
        return None
    context = compiled.__closure__[variables.index("self")].cell_contents
    original = vars(compiled).get("_torchdynamo_orig_callable")
    if original is None or not is_a(context, f"{_FRAME}.OptimizeContext"):
        return None
    layers = [context, context.callback]
    while hasattr(layers[-1], "_torchdynamo_orig_backend"):
        layers.append(layers[-1]._torchdynamo_orig_backend)
    options = {"nopython": context.fullgraph, "dynamic": context._dynamic}
    for layer in layers[:-1]:
        given = {option: vars(layer).get(name) for option, name in _NEWER_OPTIONS.items()}
        options.update({option: value for option, value in given.items() if value is not None})
    if guard_filter := getattr(context.callback.hooks, "guard_filter_fn", None):
        options["guard_filter_fn"] = guard_filter
    return functools.partial(sys.modules["torch._dynamo"].optimize, layers[-1], **options), original


def has_own_hooks(compiled_module: Any) -> bool:
    """Whether hooks are registered on the wrapper. Torch's pickle has only the module inside."""
    return any(name.endswith("_hooks") and value for name, value in vars(compiled_module).items())
