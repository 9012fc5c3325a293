"""Tensors, modules, optimizers, loaders and datasets."""

from __future__ import annotations

import sys
from typing import Any

from closure_probe.capture.objects.describers.description import Describer, Description
from closure_probe.compat import torch_tensors
from closure_probe.display import counted, dimensions
from closure_probe.sizes import format_size


def storages_of(tensor: Any) -> list[Any]:
    """The storages behind a tensor: one if it is dense, several if sparse, none on `meta`."""
    if tensor.is_meta or sys.modules["torch"].nn.parameter.is_lazy(tensor):
        return []
    return [part.untyped_storage() for part in torch_tensors.dense_parts(tensor)]


def is_dense(tensor: Any) -> bool:
    return tensor.layout is sys.modules["torch"].strided and not tensor.is_nested


def data_bytes(tensor: Any) -> int:
    """What a dense tensor's own elements take."""
    return int(tensor.numel() * tensor.element_size())


def describe_tensor(tensor: Any) -> Description:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        return Description("tensor", "not yet initialised")
    shape = "nested" if tensor.is_nested else dimensions(tensor.shape)
    words = [f"{_short(tensor.dtype)} {shape}"]
    if not tensor.is_cpu:
        words.append(f"on {tensor.device}")
    if not is_dense(tensor):
        words.append(_short(tensor.layout))
    elif (stored := sum(s.nbytes() for s in storages_of(tensor))) > data_bytes(tensor):
        words.append(f"view of a {format_size(stored)} storage")
    if tensor.is_leaf and tensor.grad is not None:
        words.append("has a gradient that pickle drops")
    elif tensor.requires_grad:
        words.append("requires grad")
    return Description("tensor", ", ".join(words))


def describe_module(module: Any) -> Description:
    nn = sys.modules["torch"].nn
    declared = torch_tensors.tensors_below(module, "parameters")
    parameters = [p for p in declared if not nn.parameter.is_lazy(p)]
    words = [counted(sum(p.numel() for p in parameters), "parameter")]
    if buffers := len(torch_tensors.tensors_below(module, "buffers")):
        words.append(counted(buffers, "buffer"))
    if gradients := sum(p.is_leaf and p.grad is not None for p in parameters):
        words.append(f"{counted(gradients, 'gradient')} that pickle drops")
    return Description("module", ", ".join(words))


def describe_optimizer(optimizer: Any) -> Description:
    tensors = sum(len(group["params"]) for group in optimizer.param_groups)
    summary = f"{counted(tensors, 'tensor')}, {len(optimizer.state):,} with state"
    return Description("optimizer", summary, borrows=True)


def describe_loader(loader: Any) -> Description:
    batches = f"batches of {loader.batch_size}" if loader.batch_size else "batches"
    return Description("loader", f"{batches} from {_origin(loader.dataset)}")


def describe_dataset(dataset: Any) -> Description:
    origin = _origin(dataset)
    return Description("dataset", "" if origin == type(dataset).__name__ else origin)


def _origin(dataset: Any) -> str:
    """Where the samples really are. A user's `__len__` could do anything, so none is called."""
    data = sys.modules["torch.utils.data"]
    cls = type(dataset)
    if issubclass(cls, data.Subset):
        return f"{len(dataset.indices):,} of {_origin(dataset.dataset)}"
    if issubclass(cls, data.ConcatDataset):
        more = " + ..." if len(dataset.datasets) > 2 else ""
        return " + ".join(map(_origin, dataset.datasets[:2])) + more
    if issubclass(cls, data.TensorDataset) and dataset.tensors:
        return counted(len(dataset.tensors[0]), "sample")
    return cls.__name__


def _short(constant: object) -> str:
    return str(constant).removeprefix("torch.")


DESCRIBERS: dict[str, Describer] = {
    "torch.Tensor": describe_tensor,
    "torch.nn.Module": describe_module,
    "torch.optim.Optimizer": describe_optimizer,
    "torch.utils.data.DataLoader": describe_loader,
    "torch.utils.data.Dataset": describe_dataset,
}
