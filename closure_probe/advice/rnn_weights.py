"""`rnn-flat-weights`: cuDNN wants an RNN's weights in one buffer, and pickle splits it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from closure_probe.capture.describers.torch_objects import data_bytes, storages_of
from closure_probe.capture.libraries import is_a
from closure_probe.capture.naming import Capture, Entry
from closure_probe.private import torch_internals
from closure_probe.sizes import format_size
from closure_probe.tree import Finding


def rnns(capture: Capture) -> list[Entry]:
    modules = capture.of_kind("module")
    return [m for m in modules if is_a(m.value, "torch.nn.RNNBase")]


def weights(rnn: Entry) -> list[Any]:
    return list(rnn.value.parameters(recurse=False))


def find(capture: Capture) -> Iterator[Finding]:
    for rnn in rnns(capture):
        tensors = weights(rnn)
        storages = [storage for tensor in tensors for storage in storages_of(tensor)]
        chunks = len(set(map(torch_internals.identity, storages)))
        shared = chunks < len(storages)
        flatten = f"all {rnn.path}.flatten_parameters() in the trainable, after .to(device)"
        if shared:
            saved = sum(s.nbytes() for s in storages) - sum(map(data_bytes, tensors))
            message = (
                f"Its {len(tensors)} weights are views, and each is pickled with the whole flat "
                f"buffer of {format_size(max(s.nbytes() for s in storages))}."
            )
            if chunks > 1:
                message += " They are also no longer one chunk."
            fix = (
                f"Before submitting, run `for p in {rnn.path}.parameters(): "
                f"p.data = p.data.cpu().clone()`. Then c{flatten}."
            )
            yield Finding("rnn-flat-weights", rnn.path, message, fix, max(saved, 0))
        elif chunks > 1 and tensors[0].is_cuda:
            message = "Its weights are not one chunk, so cuDNN compacts them at every call."
            fix = f"C{flatten} and after anything that replaces a weight."
            yield Finding("rnn-flat-weights", rnn.path, message, fix)
