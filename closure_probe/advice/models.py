"""Findings on torch models that would not work in a worker as they do here."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import is_inherited, last_typed
from closure_probe.capture.objects.describers.torch_objects import data_bytes, storages_of
from closure_probe.capture.objects.members import columns_of
from closure_probe.compat import ray_tensors, torch_tensors
from closure_probe.compat.names import is_a, loaded_class
from closure_probe.compat.torch_tensors import registered, tensors_below
from closure_probe.display import counted
from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

# `cuda-tensor` and `cuda-device-index`: a worker's GPUs are not the driver's.

_PARALLEL = "torch.nn.DataParallel"
_LATER_DEVICE = re.compile(r"cuda:[1-9][0-9]*")


def cuda_tensors(capture: Capture, situation: Situation) -> Iterator[Tip]:
    yield from _tensors(capture, situation.route.gpu_request)
    if situation.route.is_rays:
        yield from _indices(capture, situation.there)


def _tensors(capture: Capture, request: str) -> Iterator[Tip]:
    groups = collections.defaultdict(list)
    for entry in capture.of_kind("tensor"):
        if entry.value.is_cuda:
            groups[_movable(last_typed(entry))].append(entry)
    for entry, tensors in groups.items():
        what = "It is" if entry is tensors[0] else f"It holds {counted(len(tensors), 'tensor')}"
        yield Tip(
            "cuda-tensor",
            entry,
            f"{what} on {tensors[0].value.device}, which a worker that sees no GPU cannot load.",
            f"Move {entry.path} to the CPU before submitting, or {request}.",
        )


def _movable(entry: Entry) -> Entry:
    """The outermost model, optimizer or container around a tensor."""
    while entry.parent is not None and entry.parent.kind in ("module", "optimizer", "container"):
        entry = entry.parent
    return entry


def _indices(capture: Capture, there: str) -> Iterator[Tip]:
    device_type = loaded_class("torch.device")
    for entry in capture.entries:
        if entry.parent and is_a(entry.parent.value, _PARALLEL) and entry.kind != "module":
            ids = entry.value if entry.path.key == "device_ids" else ()
            if any(index > 0 for index in ids):
                yield Tip(
                    "cuda-device-index",
                    entry,
                    f"It names the GPUs {ids}, but Ray numbers each worker's GPUs from 0.",
                    f"Keep {entry.parent.path}.module, and wrap it in DataParallel {there}, "
                    f"unless each worker has {counted(max(ids) + 1, 'GPU')}.",
                )
        elif type(entry.value) in (str, device_type) and _LATER_DEVICE.fullmatch(str(entry.value)):
            held = last_typed(entry)
            change = (
                f"Set {held.path} to" if held is entry else f"Create {held.path} with the device"
            )
            yield Tip(
                "cuda-device-index",
                held,
                f"It names {entry.value}, but Ray numbers each worker's GPUs from 0.",
                f"{change} 'cuda', unless each worker has that many GPUs.",
            )


# `rnn-flat-weights`: cuDNN wants an RNN's weights in one buffer, and pickle splits it.

_CODE = "rnn-flat-weights"


def rnns(capture: Capture) -> list[Entry]:
    modules = capture.of_kind("module")
    return [m for m in modules if is_a(m.value, "torch.nn.RNNBase")]


def rnn_weights(rnn: Any) -> list[Any]:
    return torch_tensors.registered(rnn, "parameters")


def split_rnn_weights(capture: Capture, situation: Situation) -> Iterator[Tip | Finding]:
    for rnn in rnns(capture):
        if found := _pickled_repeatedly(rnn, situation.there) or scattered_weights(
            rnn.value, rnn.path
        ):
            yield found


def _pickled_repeatedly(entry: Entry, there: str) -> Tip | None:
    rnn, path = entry.value, entry.path
    storages, chunks = _storages(rnn)
    if chunks == len(storages) or ray_tensors.is_zero_copy_on():
        return None
    saved = sum(storage.nbytes() for storage in storages) - sum(map(data_bytes, rnn_weights(rnn)))
    message = (
        f"Its {len(storages)} weights are views, and each is pickled with the whole flat buffer "
        f"of {format_size(max(storage.nbytes() for storage in storages))}."
    )
    if chunks > 1:
        message += " They are also no longer one chunk."
    fix = (
        f"Before submitting, run `for p in {path}.parameters(): p.data = p.data.cpu().clone()`. "
        f"Then call {path}.flatten_parameters() {there}, after .to(device)."
    )
    return Tip(_CODE, entry, message, fix, max(saved, 0))


def scattered_weights(module: Any, path: Path) -> Finding | None:
    """The finding for an RNN whose weights are not one chunk, or None.

    On the CPU, separate weights are normal, unless some still share a flat buffer.
    """
    storages, chunks = _storages(module) if is_a(module, "torch.nn.RNNBase") else ([], 0)
    if chunks <= 1 or (chunks == len(storages) and storages[0].device.type != "cuda"):
        return None
    message = "Its weights are not one chunk, so cuDNN compacts them at every call."
    fix = f"Call {path}.flatten_parameters() after .to(device), and after replacing any weight."
    return Finding(_CODE, str(path), message, fix)


def _storages(rnn: Any) -> tuple[list[Any], int]:
    """Each weight's storage, and how many different ones there are."""
    storages = [storage for tensor in rnn_weights(rnn) for storage in storages_of(tensor)]
    return storages, len(set(map(torch_tensors.identity, storages)))


# `unregistered-module`: modules in a plain list or dict, which their owner does not know.

_MOST_ITEMS, _DEEPEST = 1000, 3


def unregistered_modules(capture: Capture, situation: Situation) -> Iterator[Finding]:
    owners, known = capture.of_kind("module"), set[int]()
    for owner in owners:
        for entry in owner.children:
            is_own = entry.kind == "container" and not is_inherited(
                type(owner.value), entry.path.key
            )
            if is_own and _modules_in(entry.value):
                known = known or {
                    id(m) for owner in owners for m in registered(owner.value, "modules")
                }
                above = {id(holder.value) for holder in owner.lineage()}
                if found := unregistered_finding(
                    entry.path, entry.value, unregistered_in(entry.value, known | above)
                ):
                    yield found


def unregistered_in(container: object, known: Container[int]) -> list[Any]:
    """The modules in a plain container that have state and are not `known`.

    A plain list is also the usual way to point at modules that are registered elsewhere. And a
    dict that has numbers, texts or tensors beside its modules is a checkpoint.
    """
    if issubclass(type(container), dict) and any(map(_is_record, _items(container))):
        return []
    held = _modules_in(container)
    return [module for module in held if id(module) not in known and _has_state(module)]


def unregistered_finding(path: Path, container: object, missed: list[Any]) -> Finding | None:
    if not missed:
        return None
    return Finding(
        "unregistered-module",
        str(path),
        f"It is a plain {type(container).__name__}, so .to(), state_dict() and the optimizer miss "
        f"its {counted(len(missed), 'module')}.",
        f"Make {path} an nn.{'ModuleDict' if issubclass(type(container), dict) else 'ModuleList'}.",
    )


def _modules_in(container: Any) -> list[Any]:
    """The modules among the first items at each of the top few levels of a plain container."""
    level = [container]
    found: list[Any] = []
    for _ in range(_DEEPEST):
        level = list(itertools.islice(itertools.chain(*map(_items, level)), _MOST_ITEMS))
        found += (item for item in level if is_a(item, "torch.nn.Module"))
    return found


def _items(obj: Any) -> Iterable[Any]:
    columns = () if is_a(obj, "torch.nn.Module") else columns_of(obj)
    return list(itertools.islice(columns[-1], _MOST_ITEMS)) if columns else ()


def _is_record(value: Any) -> bool:
    is_state = issubclass(type(value), dict) and not _modules_in(value)
    kinds = ("torch.Tensor", "torch.optim.Optimizer")
    return is_state or type(value) in (int, float, str) or any(is_a(value, kind) for kind in kinds)


def _has_state(module: Any) -> bool:
    return bool(tensors_below(module, "parameters") or tensors_below(module, "buffers"))
