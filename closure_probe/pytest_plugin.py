"""The `closure_budget` fixture."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import pytest

from closure_probe.measuring import measure
from closure_probe.policy import DEFAULT_BUDGET, unpicklable_error
from closure_probe.report import Report
from closure_probe.sizes import Size, parse_size


@pytest.fixture
def closure_budget() -> Callable[..., Report]:
    """`closure_budget(trainable, "1MiB")` returns the report, or fails the test with it."""
    return _check


def _check(trainable: object, budget: Size = DEFAULT_BUDGET) -> Report:
    __tracebackhide__ = True
    allowed = parse_size(budget)
    report = dataclasses.replace(measure(trainable), budget_bytes=allowed)
    if error := unpicklable_error(report):
        pytest.fail(str(error))
    if report.total_bytes > allowed:
        pytest.fail(str(report))
    return report
