"""Collect all tests' results in one process, which prints the summary and writes the baseline."""

from __future__ import annotations

import heapq
from typing import Any

import pytest

from closure_probe.display import printable
from closure_probe.errors import FormatError
from closure_probe.pytest_plugin import baselines
from closure_probe.pytest_plugin.settings import PluginSettings
from closure_probe.sizes import format_size

RESULTS = "closure_probe_results"
"""The attribute of a test's report that holds `Checker.results`."""

_LISTED = 10


class Results:
    def __init__(self, settings: PluginSettings) -> None:
        self._settings = settings
        self._results: dict[str, dict[str, Any]] = {}
        self._passed: set[str] = set()
        self._note = ""

    def pytest_sessionstart(self) -> None:
        if self._settings.update:
            try:
                baselines.read(self._settings.baseline)
            except (FormatError, OSError) as error:
                raise pytest.UsageError(printable(f"{error} It was left as it is.")) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self._passed.add(report.nodeid)
        if results := getattr(report, RESULTS, None):
            self._results[report.nodeid] = results

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._settings.update:
            return
        path = self._settings.baseline
        try:
            before = baselines.read(path)
            tests = self._updated(before, session.config)
            if tests != before:
                baselines.write(path, tests)
            self._note = f"{'Updated' if tests != before else 'No change to'} {path}"
        except (FormatError, OSError) as error:
            self._note = f"The baseline was not updated: {error}"
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _updated(self, before: baselines.Baselines, config: pytest.Config) -> baselines.Baselines:
        """The baselines after this run.

        A test that failed or did not run keeps its entry, unless its file is gone.
        """
        kept = {
            test: entry
            for test, entry in before.items()
            if test not in self._passed and (config.rootpath / test.partition("::")[0]).exists()
        }
        return kept | {
            test: {name: result["outline"] for name, result in results.items()}
            for test, results in self._results.items()
            if test in self._passed
        }

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        sizes = [
            (result["bytes"], name, test)
            for test, results in self._results.items()
            for name, result in results.items()
        ]
        if sizes:
            terminalreporter.section("largest closures")
        for size, name, test in heapq.nlargest(_LISTED, sizes):
            terminalreporter.line(printable(f"{format_size(size):>10}  {name}  {test}"))
        if self._note:
            terminalreporter.line(printable(self._note))
