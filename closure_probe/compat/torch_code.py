"""What `torch.compile` and a loader keep to themselves, and rebuilding them needs.

A compiled function has no public way back to its original, or to its options.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from closure_probe.compat.classes import is_a
from closure_probe.compat.names import Feature

_FRAME = "torch._dynamo.eval_frame"
COMPILED_MODULE = f"{_FRAME}.OptimizedModule"
LOADERS_ITERATOR = "_iterator"

COMPILED = Feature(
    "rebuild what torch.compile made",
    (
        f"{_FRAME}:OptimizedModule.__init__@_orig_mod",
        f"{_FRAME}:OptimizedModule.__init__@dynamo_ctx",
        f"{_FRAME}:OptimizeContext",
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
NAMES = (*COMPILED.names, *LOADERS.names)

# Options that only some releases have, under the private names that they have there.
_NEWER_OPTIONS = {"recompile_limit": "_recompile_limit", "shapes_spec": "_shapes_spec"}


def compiled_parts(compiled: Any) -> tuple[Callable[[], Any], Any] | None:
    """Take apart a compiled function or module, or return None if it is something else.

    The parts are a function that makes a compiler with the same options, and the original.
    """
    is_function = type(compiled) is types.FunctionType
    if (is_function and compiled.__globals__.get("__name__") != _FRAME) or not COMPILED.works():
        return None
    if not is_function:
        context, original = compiled.dynamo_ctx, compiled._orig_mod
    elif "self" in compiled.__code__.co_freevars:
        cell = (compiled.__closure__ or ())[compiled.__code__.co_freevars.index("self")]
        context, original = cell.cell_contents, vars(compiled).get("_torchdynamo_orig_callable")
    else:
        return None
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
