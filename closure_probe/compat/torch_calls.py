"""The functions of torch whose calls a trace looks out for, and autograd's private counters.

Torch's public hooks would tell of the same calls, but a global hook changes the path that a module
takes, and so can change its results.
"""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

NAMES = (
    "torch:_C.DisableTorchFunction",
    "torch:_C._autograd._get_sequence_nr",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._current_graph_task_id",
    "torch:_C._dynamo.eval_frame._FrameAction.SKIP",
    "torch:_C._dynamo.eval_frame._FrameExecStrategy",
    "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
    "torch:_C._has_storage",
    "torch:_C._storage_Use_Count",
    "torch:Tensor._use_count",
    "torch:nn.Module._call_impl",
    "torch.autograd.graph:Node._sequence_nr",
    "torch.optim:Optimizer.profile_hook_step",
)

_PLAIN_CALLERS = (
    *("amp/", "distributed/elastic/", "distributed/fsdp/", "multiprocessing/", "nn/", "optim/"),
    *("utils/__init__.py", "utils/data/"),
)
"""The parts of torch that call the user's code from Python, as an optimizer does Lightning's."""

_CALLED_BY_OPERATORS = ("__torch_dispatch__", "__del__")


def _torch() -> Any:
    return sys.modules["torch"]


def folder() -> str:
    return f"{os.path.dirname(_torch().__file__)}{os.sep}"


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return int(_torch()._C._current_graph_task_id())


def may_be_in_operator(callers: Sequence[types.CodeType]) -> bool:
    """Whether an operator may have called the running code, through `callers`.

    A profiler that is stopped there corrupts memory when that operator ends.
    """
    own, hooks = folder(), _torch()._C._autograd._top_saved_tensors_default_hooks(True) or ()
    if any(getattr(hook, "__code__", None) in (None, *callers) for hook in hooks):
        return True
    for code in callers:
        file = code.co_filename.removeprefix(own).replace(os.sep, "/")
        is_plain = file.startswith(_PLAIN_CALLERS) or code.co_filename == _decorators_file()
        is_opaque = code.co_filename.startswith(own) and not is_plain
        if is_opaque or code.co_name in _CALLED_BY_OPERATORS:
            return True
    return False


@functools.cache
def _decorators_file() -> str:
    """The file that calls a function which is decorated with `@torch.no_grad()` or the like."""
    return str(_torch().no_grad()(lambda: None).__code__.co_filename)


def module_call() -> types.CodeType:
    """The code that every call of a module runs. Its variables are `self`, `args` and `kwargs`."""
    code: types.CodeType = _torch().nn.Module._call_impl.__code__
    return code


def optimizer_step() -> types.CodeType:
    """The code around every optimizer's step. The first of its `args` is the optimizer."""
    code: types.CodeType = _torch().optim.Optimizer.profile_hook_step(print).__code__
    return code


def after_optimizer_steps(call: Callable[[Any], None]) -> Any:
    """A context manager in which `call` follows each optimizer's step, unless that is compiled."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    is_compiling = _torch().compiler.is_compiling

    def hook(optimizer: Any, *_: object) -> None:
        if not is_compiling():
            call(optimizer)

    never_compile(hook.__code__)
    return register_optimizer_step_post_hook(hook)


def scaler_step() -> types.CodeType:
    code: types.CodeType = _torch().amp.GradScaler.step.__code__
    return code


def graph_replay() -> types.CodeType:
    code: types.CodeType = _torch().cuda.CUDAGraph.replay.__code__
    return code


def tensor_swap() -> types.CodeType:
    """The code of `swap_tensors`. It refuses a tensor that the profiler still refers to weakly."""
    code: types.CodeType = _torch().utils.swap_tensors.__code__
    return code


def unobserved() -> Any:
    """A context manager in which the user's `__torch_function__` does not see us read tensors."""
    return _torch()._C.DisableTorchFunction()


def node_of(tensor: Any) -> Any:
    """A tensor's `grad_fn`, or None. Asking raises for some views whose base has changed."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def gradient_of(tensor: Any) -> Any:
    """The `grad` of a leaf. Asking any other tensor for it warns."""
    try:
        return tensor.grad if tensor.is_leaf else None
    except RuntimeError:
        return None


def is_held_only_by_python(tensor: Any) -> bool:
    """Whether no autograd graph and no view refers to a tensor."""
    return bool(tensor._use_count() == 1)


def count_on_storage(tensor: Any) -> int:
    """How many tensors have the storage of this one, wherever they are held."""
    return int(_torch()._C._storage_Use_Count(tensor.untyped_storage()._cdata)) - 1


def sequence_of(node: Any) -> int:
    return int(node._sequence_nr())


def sequence_counter() -> Any:
    """The function that gives the number which this thread's next autograd node will get."""
    return _torch()._C._autograd._get_sequence_nr


def has_storage(value: object) -> bool:
    """Whether `value` is a plain tensor whose data has an address, unlike one inside `vmap`."""
    torch = _torch()
    return type(value) in (torch.Tensor, torch.nn.Parameter) and bool(torch._C._has_storage(value))


def address_of(tensor: Any) -> int:
    """Where the storage of a plain tensor begins, or 0 if torch will not tell."""
    try:
        return int(tensor.data_ptr() - tensor.storage_offset() * tensor.element_size())
    except RuntimeError:
        return 0


def never_compile(code: types.CodeType) -> None:
    """Keep `torch.compile` off a frame and all that it calls, without importing the compiler."""
    frames = _torch()._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
