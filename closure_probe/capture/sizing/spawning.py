"""How `multiprocessing` would reduce an object, found without running its reducers.

Those have effects: they move each tensor into shared memory, and duplicate each socket. So what
travels as a handle gets a blank of about the handle's size here.
"""

from __future__ import annotations

import io
import socket
from multiprocessing.reduction import ForkingPickler
from typing import Any

from closure_probe.capture.sizing.reducer import StandardReducer
from closure_probe.compat import torch_tensors
from closure_probe.compat.classes import is_a

_HANDLE_BYTES = 160
_OF_HANDLES = tuple(
    f"multiprocessing.{name}"
    for name in ("connection", "heap", "queues", "sharedctypes", "synchronize")
)


class SpawnReducer(StandardReducer):
    def __init__(self) -> None:
        super().__init__()
        self._handles: set[type] = {socket.socket}
        for cls, reduce in ForkingPickler(io.BytesIO()).dispatch_table.items():
            module = str(getattr(reduce, "__module__", ""))
            if module in _OF_HANDLES:
                self._handles.add(cls)
            elif cls not in self._handles and not module.startswith("torch."):
                self.dispatch_table[cls] = reduce

    def override(self, obj: Any) -> Any:
        if is_a(obj, "torch.Tensor") and obj.requires_grad and not obj.is_leaf:
            raise RuntimeError("torch sends no tensor that is part of an autograd graph")
        cls = type(obj)
        if torch_tensors.is_storage(obj) or cls in self._handles or cls.__module__ in _OF_HANDLES:
            return bytes, (self._zeros(_HANDLE_BYTES),)
        return super().override(obj)
