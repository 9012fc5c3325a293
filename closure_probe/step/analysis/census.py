"""Take a census of the process's tensors, and find the holders that no variable scan has found.

That reads the whole heap several times. So it is done only for memory that outlives its pass, for
memory that a trace did not see being made, and between an actor's trials.
"""

from __future__ import annotations

import collections
import gc
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from closure_probe.capture.objects.referrers import Held, Holder, holders_of
from closure_probe.compat import torch_calls
from closure_probe.paths import Path
from closure_probe.step.analysis import holders, tensors
from closure_probe.step.analysis.allocation_log import AllocationLog, DeviceLog, Stock
from closure_probe.step.analysis.allocations import Allocation, total

_MOST_GROUPS, _SMALLEST_BYTES = 8, 2**16


class Counted(NamedTuple):
    """One storage. It holds no tensor, so it can be kept."""

    device: str
    size: int
    has_graph: bool


def take() -> dict[int, Counted]:
    """The storage of every tensor that is a Python object, by address."""
    with torch_calls.unobserved():
        return {
            address: Counted(
                str(tensor.device),
                tensor.untyped_storage().nbytes(),
                torch_calls.node_of(tensor) is not None,
            )
            for address, tensor in _tensors().items()
        }


def _tensors() -> dict[int, Any]:
    torch = sys.modules["torch"]
    classes = {id(torch.Tensor), id(torch.nn.Parameter)}
    alive = [obj for obj in gc.get_objects() if id(type(obj)) in classes]
    found = {torch_calls.address_of(t): t for t in alive if torch_calls.has_storage(t)}
    found.pop(0, None)
    return found


def _holders(groups: list[list[int]], variables: Mapping[int, Path]) -> list[Holder | None]:
    """The holder of each group of addresses, going by two of them."""
    if not groups:
        return []
    samples = [list(dict.fromkeys((group[0], group[len(group) // 2]))) for group in groups]
    with torch_calls.unobserved():
        targets = list(map(_tensors().get, (address for pair in samples for address in pair)))
    found = iter(holders_of(targets, variables))
    return [_shared([holder for _ in pair if (holder := next(found))]) for pair in samples]


def _shared(found: list[Holder]) -> Holder | None:
    """The holder that both have, or else the container of the first."""
    if not found:
        return None
    first, *others = sorted(found, key=lambda holder: holder.how is Held.BY_UNKNOWN)
    shared = others and holders.common_holder([holder.path for holder in found])
    return first._replace(path=shared or _container(first.path))


# Memory that outlives its pass


def find_keepers(log: AllocationLog, variables: Callable[[], Mapping[int, Path]]) -> None:
    """Add to `log.keepers` what holds the leftovers of earlier passes, if they are many."""
    for device_log in log.devices.values():
        known = {maker for maker, holder in log.keepers.items() if holder.path.root}
        for pile in tensors.by_maker(
            tensors.piled(a for a in device_log.live.values() if a.is_reached)
        ):
            if tensors.container_of(pile):
                log.contained.add(pile[0].maker)
        suspects = _unnamed_leftovers(device_log, known | log.contained)
        if total(suspects) < _worth_a_search(device_log):
            continue
        device_log.searched_bytes, counted = total(suspects), take()
        groups = {
            group[0].maker: addresses
            for group in tensors.by_maker(suspects)
            if (addresses := [a.address for a in group if a.address in counted])
        }
        # A graph can hang from a tensor of any size.
        roots = [maker for maker, group in groups.items() if counted[group[0]].has_graph]
        chosen = list(dict.fromkeys([*roots[:2], *groups]))[:_MOST_GROUPS]
        found = _holders([groups[maker] for maker in chosen], variables())
        log.keepers.update((m, holder) for m, holder in zip(chosen, found, strict=True) if holder)
        if holder := next((h for h in map(log.keepers.get, roots) if h and h.path.root), None):
            saved = (a.maker for a in suspects if a.maker not in log.keepers)
            log.graph_keepers.update(dict.fromkeys(saved, holder))


def _worth_a_search(device_log: DeviceLog) -> float:
    return max(device_log.level / 20, 2 * device_log.searched_bytes, _SMALLEST_BYTES)


def _unnamed_leftovers(device_log: DeviceLog, known: Collection[object]) -> list[Allocation]:
    live = [allocation for allocation in device_log.live.values() if allocation.maker not in known]
    unnamed = [a for group in tensors.by_maker(live) for a in _unnamed(group)]
    if total(unnamed) < _worth_a_search(device_log):
        return []
    lines = {allocation.place.line for allocation in unnamed}
    leftovers = tensors.leftovers(a for a in device_log.allocations if a.place.line in lines)
    return [allocation for allocation in unnamed if allocation in leftovers]


def _unnamed(alike: list[Allocation]) -> list[Allocation]:
    """Those whose holder the latest scan does not tell. A pile needs one for all."""
    return alike if tensors.piled(alike) else [a for a in alike if not a.is_reached]


# Memory that was not seen being made


def find_stocks(
    log: AllocationLog, named: Mapping[int, Path], variables: Mapping[int, Path]
) -> None:
    followed = {address for device_log in log.devices.values() for address in device_log.live}
    unfollowed = {address: one for address, one in take().items() if address not in followed}
    log.stocks = stocks(unfollowed, named, variables)


def stocks(
    counted: Mapping[int, Counted], named: Mapping[int, Path], variables: Mapping[int, Path]
) -> list[Stock]:
    """Those storages by holder, largest first. `named` has the paths that a scan has found."""
    by_size = collections.defaultdict(list)
    for address in counted.keys() - named.keys():
        by_size[counted[address][:2]].append(address)
    groups = sorted(by_size.values(), key=lambda group: -_bytes(group, counted))[:_MOST_GROUPS]
    groups = [group for group in groups if _bytes(group, counted) >= _SMALLEST_BYTES]
    found = {a: Holder(Held.BY_VARIABLE, named[a]) for a in counted.keys() & named.keys()}
    for group, holder in zip(groups, _holders(groups, variables), strict=True):
        if holder and holder.path.root:
            found.update(dict.fromkeys(group, holder))
    sizes: collections.Counter[tuple[str, Holder]] = collections.Counter()
    for address, (how, path) in found.items():
        sizes[counted[address].device, Holder(how, _container(path))] += counted[address].size
    return [Stock(*key, size) for key, size in sizes.most_common()]


def _bytes(addresses: Iterable[int], counted: Mapping[int, Counted]) -> int:
    return sum(counted[address].size for address in addresses)


def _container(path: Path) -> Path:
    """`path` up to its first list, dict or set."""
    items = (n for n, step in enumerate(path.steps) if step.kind != "attribute")
    return path.up_to(next(items, len(path.steps)))
