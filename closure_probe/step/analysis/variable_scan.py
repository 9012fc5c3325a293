"""Look through the user's variables, to learn what the live allocations are and who holds them."""

from __future__ import annotations

import bisect
import collections
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from closure_probe.compat import torch_calls, torch_events, torch_tensors
from closure_probe.compat.torch_events import Form
from closure_probe.paths import Path
from closure_probe.step.analysis import graphs, holders
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.recording.segments import Origins
from closure_probe.usage import Role

_PINNED_RATIO, _SMALLEST_PINNED = 4, 2**12


class VariableScan:
    """The tensors that the user's variables reach now. It keeps them alive, so drop it soon."""

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        owners: Iterable[Any],
        is_users: Callable[[str], bool],
        unread: Collection[str] = (),
    ) -> None:
        """`owners` are modules and optimizers that count whether or not `roots` lead to them.

        `unread` are the names of the roots that no code will read again.
        """
        self._roots, self._is_users, self._unread = list(roots), is_users, unread
        torch, owners = sys.modules["torch"], list(owners)
        self.tensors: list[tuple[Any, Path]] = []
        for obj, path in holders.walk(self._roots, is_users):
            if torch_calls.has_storage(obj):
                self.tensors.append((obj, path))
            elif issubclass(type(obj), torch.nn.Module | torch.optim.Optimizer):
                owners.append(obj)
        self.owners = list({id(owner): owner for owner in owners}.values())
        self.roles = [pair for owner in self.owners for pair in _owned(owner)]

    def enter(self, logs: Iterable[AllocationLog], origins: Origins) -> None:
        """Write roles, holders and kept graphs into `logs`, whose events must all be flushed."""
        roles = [(torch_calls.address_of(tensor), tensor, role) for tensor, role in self.roles]
        # The longest path goes last: `history[3]` says more than the `output` that is also it.
        held = sorted(self.tensors, key=lambda pair: len(pair[1].steps))
        holding = [(torch_calls.address_of(tensor), tensor, path) for tensor, path in held]
        carriers = list(graphs.carriers(self.tensors, origins))
        for log in logs:
            log.carriers = carriers or log.carriers
            live = {
                at: a for device_log in log.devices.values() for at, a in device_log.live.items()
            }
            kept = graphs.kept_graphs(self.tensors, origins, live)
            log.kept_graphs.update((graph.line, graph) for graph in kept)
            allocation_at = allocation_finder(live.values())
            for address, tensor, role in roles:
                if allocation := allocation_at(address):
                    allocation.known_role = role
                    _note_form(allocation, tensor)
            for allocation in live.values():
                allocation.is_scanned, allocation.is_reached = True, False
            for address, tensor, path in holding:
                if allocation := live.get(address):
                    allocation.holder, allocation.is_reached = path, True
                    _note_form(allocation, tensor)
            self._note_idle(log, [(live[at], t, path) for at, t, path in holding if at in live])

    def _note_idle(self, log: AllocationLog, held: list[tuple[Allocation, Any, Path]]) -> None:
        """Note what is held only through small views, or only by variables that go unread."""
        views, unread = collections.defaultdict(list), set[Allocation]()
        held = [pair for pair in held if pair[0].known_role in (None, Role.INPUTS)]
        for allocation, tensor, path in held:
            views[allocation].append(tensor)
            if path.root in self._unread and torch_calls.is_held_only_by_python(tensor):
                unread.add(allocation)
        unread = {allocation for allocation in unread if not allocation.unread_names}
        if total(unread) * 20 > sum(device_log.level for device_log in log.devices.values()):
            self._note_unread(unread, log)
        for allocation, seen in views.items():
            now = log.devices[allocation.event.record.device].position
            size = sum(allocation.size if view.is_nested else view.nbytes for view in seen)
            is_pinned = size * _PINNED_RATIO <= allocation.size > _SMALLEST_PINNED
            # A loop over a tensor's parts holds the others, where no variable shows them.
            is_pinned = is_pinned and torch_calls.count_on_storage(seen[0]) <= len(seen) + 1
            allocation.viewed_bytes = size
            allocation.pinned_from = min(allocation.pinned_from, now) if is_pinned else math.inf

    def _note_unread(self, suspects: set[Allocation], log: AllocationLog) -> None:
        """The first search found one path to each. These find all variables that lead to it."""
        reached = functools.partial(holders.addresses_from, is_users_file=self._is_users)
        in_use = reached(pair for pair in self._roots if pair[0] not in self._unread)
        by_name = {pair[0]: reached([pair]) for pair in self._roots if pair[0] in self._unread}
        for suspect in (suspect for suspect in suspects if suspect.address not in in_use):
            suspect.unread_from = log.devices[suspect.event.record.device].position
            suspect.unread_names = tuple(
                name for name in by_name if suspect.address in by_name[name]
            )


def allocation_finder(allocations: Iterable[Allocation]) -> Callable[[int], Allocation | None]:
    """Return a function from an address to the allocation that contains it.

    An address need not be an allocation's first: a mapped file is one allocation for many storages.
    """
    by_address = {allocation.address: allocation for allocation in allocations}
    starts = sorted(by_address)

    def allocation_at(address: int) -> Allocation | None:
        position = bisect.bisect(starts, address)
        nearest = by_address[starts[position - 1]] if position else None
        return nearest if nearest and address < nearest.address + nearest.size else None

    return allocation_at


def _note_form(allocation: Allocation, tensor: Any) -> None:
    """Record an allocation's shape and dtype. A tensor that covers only a part tells the dtype."""
    if not tensor.is_nested:
        form = torch_events.form_of(tensor.shape, tensor.dtype, allocation.event.record)
        flat = Form((allocation.size // tensor.element_size(),), torch_events.name_of(tensor.dtype))
        allocation.known_form = form or allocation.form or flat


def _owned(owner: Any) -> Iterator[tuple[Any, Role]]:
    """The tensors of one module or optimizer, each with its role."""
    if issubclass(type(owner), sys.modules["torch"].nn.Module):
        weights = torch_tensors.registered(owner, "parameters")
        weights += torch_tensors.registered(owner, "buffers")
    else:
        weights = [w for group in vars(owner).get("param_groups", ()) for w in group["params"]]
        for state in list(vars(owner).get("state", {}).values()):
            values = list(state.values()) if type(state) is dict else [state]
            yield from (
                (value, Role.OPTIMIZER) for value in values if torch_calls.has_storage(value)
            )
    for weight in filter(torch_calls.has_storage, weights):
        yield weight, Role.WEIGHTS
        if torch_calls.has_storage(gradient := torch_calls.gradient_of(weight)):
            yield gradient, Role.GRADIENTS
