"""How `multiprocessing` would reduce an object, found without running its reducers.

Those have effects: they move each tensor into shared memory, and duplicate each socket. So what
travels as a handle gets a blank of about the handle's size here.
"""

from __future__ import annotations

import io
import socket
from multiprocessing.reduction import ForkingPickler
from typing import Any

from closure_probe.capture.objects.handles import needs_own_pickler
from closure_probe.capture.objects.importable import package_of
from closure_probe.capture.sizing.reducer import StandardReducer
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a

_HANDLE_BYTES = 160


class SpawnReducer(StandardReducer):
    def __init__(self) -> None:
        super().__init__()
        for cls, reduce in ForkingPickler(io.BytesIO()).dispatch_table.items():
            is_torchs = package_of(getattr(reduce, "__module__", "")) == "torch"
            if not (is_torchs or _is_handle(cls)):
                self.dispatch_table[cls] = reduce

    def override(self, obj: Any) -> Any:
        if is_a(obj, "torch.Tensor") and obj.requires_grad and not obj.is_leaf:
            raise RuntimeError("torch sends no tensor that is part of an autograd graph")
        if torch_tensors.is_storage(obj) or _is_handle(type(obj)):
            return bytes, (self._zeros(_HANDLE_BYTES),)
        return super().override(obj)


def _is_handle(cls: type) -> bool:
    return cls is socket.socket or needs_own_pickler(cls)
