"""`cuda-tensor` and `cuda-device-index`: a worker's GPUs are not the driver's."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.naming.ownership import last_typed
from closure_probe.compat.classes import is_a, loaded_class
from closure_probe.display import counted

_PARALLEL = "torch.nn.DataParallel"
_LATER_DEVICE = re.compile(r"cuda:[1-9][0-9]*")


def find(capture: Capture, situation: Situation) -> Iterator[Tip]:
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
