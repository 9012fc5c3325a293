"""One allocation, from when it is made until it is freed, and the role that it played."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from closure_probe.compat import torch_events
from closure_probe.compat.torch_events import Form
from closure_probe.compat.torch_profiler import CAST
from closure_probe.paths import Path
from closure_probe.step.recording.places import Event, Place
from closure_probe.usage import Role

_FORWARD_ONLY = frozenset(
    f"aten::{name}"
    for name in (
        *("addmm", "batch_norm", "conv1d", "conv2d", "conv3d", "cross_entropy_loss", "gru"),
        *("layer_norm", "linear", "lstm", "scaled_dot_product_attention"),
    )
)
_PRODUCTS = frozenset(
    f"aten::{name}" for name in ("addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv")
)


@dataclass(slots=True, eq=False)
class Allocation:
    event: Event
    size: int
    born: float
    """Its position among its device's events, as is `died`."""
    died: float = math.inf
    end: Event | None = None
    known_role: Role | None = None
    """A role that was observed, as by a variable scan. It wins over the one `role` would guess."""
    holder: Path | None = None
    """The user's variable that was last seen to hold it."""
    known_form: Form | None = None
    is_scanned: bool = False
    """Whether a variable scan has looked for it."""
    is_reached: bool = False
    """Whether the latest scan has found it."""
    viewed_bytes: int = 0
    """How much of it the user's variables showed at the last scan that found it."""
    pinned_from: float = math.inf
    """The position from which only small views of it were seen to hold it."""
    unread_from: float = math.inf
    """The position from which only variables that are never read again were seen to hold it."""
    unread_names: tuple[str, ...] = ()
    """Those variables."""

    @property
    def place(self) -> Place:
        return self.event.place

    @property
    def address(self) -> int:
        return self.event.record.address or 0

    @property
    def round(self) -> object:
        """A key that tells a loop's passes apart.

        A loop that builds layers or batches is one pass, unless a model runs meanwhile.
        """
        is_prepared = self.known_role in (Role.WEIGHTS, Role.INPUTS)
        return ("after", self.place.model_calls) if is_prepared else self.place.round

    @property
    def operators(self) -> tuple[str, ...]:
        return self.event.record.operators

    @property
    def operator(self) -> str:
        """The outermost operator: the one that Python called, or the node of the backward pass."""
        return self.operators[0].rpartition(": ")[2] if self.operators else ""

    @property
    def form(self) -> Form | None:
        return self.known_form or self.event.record.form

    @property
    def shape(self) -> tuple[int, ...]:
        return form.shape if (form := self.form) else ()

    @property
    def maker(self) -> Hashable:
        """A key shared by all that one operator in the code allocates, in any layer or pass."""
        place = self.place
        where = place.line, place.inner, any_layer(place.module)
        return where, self.operator, self.event.is_backward

    @property
    def is_the_models(self) -> bool:
        """Whether it was seen to be a weight, or a weight's gradient."""
        return self.known_role in (Role.WEIGHTS, Role.GRADIENTS)

    @property
    def is_scratch(self) -> bool:
        """Whether the operator that made it also freed it."""
        return self.end is not None and self.end.record.operator is self.event.record.operator

    @property
    def is_cast(self) -> bool:
        return CAST in self.operators

    @property
    def is_workspace(self) -> bool:
        """Whether it is what cuBLAS takes for good, at the first product on a thread and stream."""
        if self.end or self.holder or self.event.record.device == "cpu":
            return False
        is_raw = self.form is None or self.form.dtype == "uint8"
        is_in_product = not _PRODUCTS.isdisjoint(self.operators)
        return is_raw and is_in_product and torch_events.is_workspace_size(self.size)

    @property
    def is_recomputed(self) -> bool:
        """Whether a checkpoint made it, running forward again inside the backward pass."""
        return self.event.is_backward and not _FORWARD_ONLY.isdisjoint(self.operators)

    @property
    def role(self) -> Role:
        """Unless it is known, it is guessed from when this was made and freed."""
        end, place = self.end, self.place
        if self.known_role:
            return self.known_role
        if self.is_workspace:
            return Role.OTHER
        if self.event.is_backward:
            if end is None or not end.is_backward:
                return Role.GRADIENTS
            return (
                Role.ACTIVATIONS if self.is_recomputed and not self._is_inner else Role.TEMPORARIES
            )
        if place.is_in_optimizer:
            return Role.TEMPORARIES if end else Role.OPTIMIZER
        if end and end.is_backward:
            return Role.ACTIVATIONS
        if end and self._ended_with_its_statement(end):
            return Role.TEMPORARIES
        return Role.ACTIVATIONS if place.module or place.makes_graph else Role.OTHER

    @property
    def _is_inner(self) -> bool:
        """Whether it was freed inside the operator of a recomputation."""
        return self.end is not None and self.end.record.operators[:3] == self.operators[:3]

    def _ended_with_its_statement(self, end: Event) -> bool:
        call = self.place.call
        if call and call.is_module:
            return end.time_ns < call.end_ns
        return end.running.visit == self.place.visit


@functools.lru_cache(maxsize=4096)
def any_layer(module: Path | None) -> Path | None:
    """A module's path, with `*` for the index of each repeated layer."""
    return module and module.with_any_index()


def total(allocations: Iterable[Allocation]) -> int:
    return sum(allocation.size for allocation in allocations)
