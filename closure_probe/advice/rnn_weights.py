"""`rnn-flat-weights`: cuDNN wants an RNN's weights in one buffer, and pickle splits it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from closure_probe.advice.situation import Situation
from closure_probe.advice.tips import Tip
from closure_probe.capture.naming.entries import Capture, Entry
from closure_probe.capture.objects.describers.torch_objects import data_bytes, storages_of
from closure_probe.compat import ray_tensors, torch_tensors
from closure_probe.compat.classes import is_a
from closure_probe.paths import Path
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

_CODE = "rnn-flat-weights"


def rnns(capture: Capture) -> list[Entry]:
    modules = capture.of_kind("module")
    return [m for m in modules if is_a(m.value, "torch.nn.RNNBase")]


def weights(rnn: Any) -> list[Any]:
    return torch_tensors.registered(rnn, "parameters")


def find(capture: Capture, situation: Situation) -> Iterator[Tip | Finding]:
    for rnn in rnns(capture):
        if found := _pickled_repeatedly(rnn, situation.there) or scattered(rnn.value, rnn.path):
            yield found


def _pickled_repeatedly(entry: Entry, there: str) -> Tip | None:
    rnn, path = entry.value, entry.path
    storages, chunks = _storages(rnn)
    if chunks == len(storages) or ray_tensors.is_zero_copy_on():
        return None
    saved = sum(storage.nbytes() for storage in storages) - sum(map(data_bytes, weights(rnn)))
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


def scattered(module: Any, path: Path) -> Finding | None:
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
    storages = [storage for tensor in weights(rnn) for storage in storages_of(tensor)]
    return storages, len(set(map(torch_tensors.identity, storages)))
