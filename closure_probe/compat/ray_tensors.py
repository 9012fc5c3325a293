"""The reducer that `RAY_ENABLE_ZERO_COPY_TORCH_TENSORS=1` puts into Ray's pickler.

It turns a tensor into an array of the bytes of its elements. For a tensor that is on a GPU, or is
not contiguous, that array is a copy. Older releases have no such flag, so nothing here is required.
"""

from __future__ import annotations

import sys
from typing import Any

from closure_probe.compat.names import loaded_class
from closure_probe.compat.picklers import pickler_class

_MODULE = "ray._private.tensor_serialization_utils"


def is_zero_copy(reducer: Any) -> bool:
    """Whether `reducer`, from a pickler's dispatch table, is that one."""
    return getattr(reducer, "__module__", None) == _MODULE


def is_zero_copy_on() -> bool:
    """Whether tensors are now pickled that way, and so each without the rest of its storage."""
    return is_zero_copy(pickler_class().dispatch_table.get(loaded_class("torch.Tensor")))


def reduce_without_data(tensor: Any, reducer: Any) -> tuple[Any, ...] | None:
    """What `reducer` would return, with untouched memory in place of a copy, or else None."""
    if not is_zero_copy(reducer) or not is_plain(tensor):
        return None
    rebuild = getattr(sys.modules[_MODULE], "_zero_copy_tensors_deserializer", None)
    if tensor.is_cpu and tensor.is_contiguous():
        data = tensor.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    else:
        data = sys.modules["numpy"].empty(tensor.numel() * tensor.element_size(), "u1")
    return rebuild and (rebuild, (data, str(tensor.dtype), tuple(tensor.shape), str(tensor.device)))


def is_plain(tensor: Any) -> bool:
    """Whether a tensor's elements are simply what its memory holds."""
    is_lazy = tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is sys.modules["torch"].strided and not (is_lazy or tensor.is_nested)
