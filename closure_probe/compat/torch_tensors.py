"""The private parts of torch's storages, sparse tensors and modules.

Pickling a tensor goes through a `TypedStorage`, whose public methods all warn that the class is
deprecated. The private ones used here are those that torch's own pickling calls.
"""

from __future__ import annotations

import functools
import io
import sys
from typing import Any, Literal

from closure_probe.compat.names import Feature
from closure_probe.compat.torch_storages import untyped

STORAGES = Feature(
    "measure or offload tensors without copying them",
    (
        "torch:TypedStorage.__init__@_untyped_storage",
        "torch:TypedStorage.__init__@_internal",
        "torch:UntypedStorage._cdata",
    ),
)
SPARSE = Feature(
    "see the storages of sparse tensors", ("torch:Tensor._indices", "torch:Tensor._values")
)
MODULES = Feature(
    "name the parameters and layers of modules",
    (
        "torch:nn.Module.__getattr__@_parameters",
        "torch:nn.Module.__getattr__@_buffers",
        "torch:nn.Module.__getattr__@_modules",
        "torch:nn.Module.register_forward_hook@_forward_hooks",
    ),
)
NAMES = (*STORAGES.names, *SPARSE.names, *MODULES.names)

_works = functools.cache(Feature.works)  # these are asked about for each tensor and module

_COUNT_BYTES = 8  # torch writes the number of elements between a storage's header and its data
_header_lengths: dict[tuple[Any, ...], int] = {}


def is_storage(obj: object) -> bool:
    """Whether `obj` is a CPU or CUDA storage. Other devices are left to torch."""
    return is_storage_class(type(obj)) and untyped(obj).device.type in ("cpu", "cuda")


def is_storage_class(cls: type) -> bool:
    torch: Any = sys.modules.get("torch")
    return bool(torch) and cls in (torch.TypedStorage, torch.UntypedStorage) and _works(STORAGES)


def identity(storage: Any) -> int:
    """A number that all wrappers of one storage share. `data_ptr` is 0 for all empty storages."""
    return id(untyped(storage))  # torch keeps that one object for as long as the storage lasts


@functools.cache
def storage_loader() -> Any:
    """The function that `storage.__reduce__()` names."""
    return sys.modules["torch"].UntypedStorage(0, device="cpu").__reduce__()[0]


def dense_parts(tensor: Any) -> list[Any]:
    """The tensors that hold a tensor's data. `indices()` refuses an uncoalesced one."""
    layout = str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        return [tensor._indices(), tensor._values()] if _works(SPARSE) else []
    if layout in ("sparse_csr", "sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in ("sparse_csc", "sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.is_nested:
        return [tensor.values()]
    return [tensor] if layout == "strided" else []


def has_forward_hook(module: Any) -> bool:
    return bool(vars(module).get("_forward_hooks"))


def module_contents(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What is registered on a module, and its other attributes.

    `named_children()` and its kin skip a second name for one object, and can be overridden. A
    module from `torch.jit.trace` has nothing registered on itself.
    """
    others = dict(vars(module))
    if not _works(MODULES):
        return {}, others
    tables = (others.pop(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    registered = {name: value for table in tables for name, value in table.items()}
    for name in [name for name in others if name.startswith("_")]:
        if name.endswith(("_hooks", "_kwargs", "_called", "_set")) and not others[name]:
            del others[name]  # torch's own hook tables, a dozen to each module
    return registered, others


def registered(module: Any, kind: Literal["parameters", "buffers", "modules"]) -> list[Any]:
    """What a module itself has registered of one kind. Its own methods could be overridden."""
    return [value for value in vars(module).get(f"_{kind}", {}).values() if value is not None]


def submodules(module: Any) -> list[Any]:
    """`module` and all that is registered below it, each once."""
    found, seen = [module], {id(module)}
    for current in found:
        for child in registered(current, "modules"):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def tensors_below(module: Any, kind: Literal["parameters", "buffers"]) -> list[Any]:
    """The parameters or buffers of `module` and its submodules, each once."""
    return [
        *{
            id(t): t for submodule in submodules(module) for t in registered(submodule, kind)
        }.values()
    ]


class _HeaderWritten(Exception):
    pass


class _HeaderFile(io.BytesIO):
    """A file that stops `torch.save` at its one flush, between the header and the data."""

    def flush(self) -> None:
        raise _HeaderWritten


def saved_length(storage: Any) -> int:
    """The length of the bytes in `storage.__reduce__()`, found without reading the data."""
    raw = untyped(storage)
    size: int = raw.nbytes()
    # The header spells out these, and gives the size in as few bytes as will hold it.
    key = (getattr(storage, "dtype", None), raw.device, len(str(raw._cdata)), size.bit_length())
    if key not in _header_lengths:
        file = _HeaderFile()
        try:
            sys.modules["torch"].save(storage, file, _use_new_zipfile_serialization=False)
        except _HeaderWritten:
            _header_lengths[key] = file.tell()
        else:
            return file.tell()
    return _header_lengths[key] + _COUNT_BYTES + size
