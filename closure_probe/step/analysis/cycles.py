"""Notice memory that piles up where no variable holds it."""

from __future__ import annotations

from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.analysis.allocations import total


def are_suspected(log: AllocationLog) -> bool:
    """Whether to collect garbage. That is slow, so it is done again only once the peak doubles."""
    if log.kept_graphs:
        return False
    for device_log in log.devices.values():
        enough = device_log.peak / 4
        is_large = device_log.level >= enough and device_log.peak > 2 * log.searched_at
        if is_large and total(tensors.unheld(device_log.live.values())) >= enough:
            log.searched_at = device_log.peak
            return True
    return False
