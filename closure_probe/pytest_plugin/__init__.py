"""The pytest plugin: budgets and a baseline file go in, and failures and a summary come out.

This file has the hooks, fixtures and marker, and pytest imports it in every run. Read `checker.py`
next, which checks one test.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest

from closure_probe.pytest_plugin import settings
from closure_probe.pytest_plugin.budgets import MemoryBudget
from closure_probe.pytest_plugin.checker import Checker
from closure_probe.pytest_plugin.results import RESULTS, Results
from closure_probe.sizes import Size

_SETTINGS = pytest.StashKey[settings.PluginSettings]()
_CHECKER = pytest.StashKey[Checker]()


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "closure_budget(budget, parts=None, stored=None): "
        "check all that the test submits to Ray against these.",
    )
    config.stash[_SETTINGS] = settings.PluginSettings.read(config)
    if not hasattr(config, "workerinput"):  # under xdist, only the controller collects results
        config.pluginmanager.register(Results(config.stash[_SETTINGS]))


@pytest.fixture
def closure_budget(request: pytest.FixtureRequest) -> Checker:
    """`closure_budget(trainable, "1MiB", parts={...})` returns the report, or fails the test."""
    return _checker(request.node)


@pytest.fixture
def memory_budget(request: pytest.FixtureRequest) -> Callable[[Size], MemoryBudget]:
    """`with memory_budget("100MiB"): step()` fails the test if the peak is higher than that."""
    return functools.partial(MemoryBudget, request.node)


def _checker(item: pytest.Item) -> Checker:
    if _CHECKER not in item.stash:
        item.stash[_CHECKER] = Checker(item, item.config.stash[_SETTINGS])
    return item.stash[_CHECKER]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if item.get_closest_marker("closure_budget") is None:
        return (yield)
    with _checker(item).checking_submissions():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Attach a test's results to its last report, which xdist sends to the controller."""
    report = yield
    if report.when == "teardown" and _CHECKER in item.stash:
        setattr(report, RESULTS, item.stash[_CHECKER].results)
        del item.stash[_CHECKER]
    return report
