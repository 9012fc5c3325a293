"""The `memory_budget` fixture's context manager."""

from __future__ import annotations

from typing import Any

import pytest

from closure_probe.sizes import Size, format_apart, parse_size
from closure_probe.step.trace import Trace


class MemoryBudget(Trace):
    def __init__(self, item: pytest.Item, budget: Size) -> None:
        super().__init__()
        self._item, self._allowed = item, parse_size(budget)

    def __exit__(self, *exc_info: Any) -> None:
        __tracebackhide__ = True
        super().__exit__(*exc_info)
        if exc_info[0] is not None:
            return
        self._item.user_properties.append(("peak_bytes", self.peak_bytes))
        if self.peak_bytes > self._allowed:
            peak, allowed = format_apart(self.peak_bytes, self._allowed)
            pytest.fail(f"The peak of {peak} is over the budget of {allowed}.\n\n{self}")
        if self.gaps:
            pytest.fail(f"The budget could not be checked. {' '.join(self.gaps)}")
