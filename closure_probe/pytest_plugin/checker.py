"""One test's checks against its budgets and its baseline."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import pytest

from closure_probe import routes
from closure_probe.capture.objects.authors import is_users_module
from closure_probe.capture.objects.scripts import is_submitted_by
from closure_probe.capture.objects.wrappers import layers
from closure_probe.cluster import hooks
from closure_probe.compat.picklers import by_value
from closure_probe.display import printable
from closure_probe.errors import FormatError
from closure_probe.guards.measuring import measure
from closure_probe.guards.session import Watch
from closure_probe.pytest_plugin import baselines
from closure_probe.pytest_plugin.budgets import Budget
from closure_probe.pytest_plugin.settings import PluginSettings
from closure_probe.report import Diff, Report
from closure_probe.sizes import Size


class Checker:
    """The value of the `closure_budget` fixture."""

    def __init__(self, item: pytest.Item, settings: PluginSettings) -> None:
        self.results: dict[str, dict[str, Any]] = {}
        """Each measured trainable's size and outline, by name, as values that xdist can send."""
        self._item, self._settings = item, settings
        self._default = Budget(settings.budget_bytes, {}, settings.stored_bytes)
        if marker := item.get_closest_marker("closure_budget"):
            self._default = self._budget(*marker.args, **marker.kwargs)

    def __call__(
        self,
        trainable: object,
        budget: Size | None = None,
        parts: Mapping[str, Size] | None = None,
        *,
        stored: Size | None = None,
    ) -> Report:
        __tracebackhide__ = True
        allowed = self._budget(budget, parts, stored=stored)
        report = dataclasses.replace(_as_launched(trainable), budget_bytes=allowed.total_bytes)
        if failure := self._failure(report, allowed):
            pytest.fail(failure)
        return report

    @contextlib.contextmanager
    def checking_submissions(self) -> Iterator[None]:
        """Check everything that is submitted to Ray inside the `with` statement.

        A submission over its budget fails the test before Ray sees it. The test fails again at the
        end, in case the code under test swallowed the first failure.
        """
        failures, reports = [], []

        def check(report: Report) -> None:
            report = dataclasses.replace(report, budget_bytes=self._default.total_bytes)
            reports.append(report)
            if failure := self._failure(report, self._default):
                failures.append(failure)
                pytest.fail(failure, pytrace=False)

        with hooks.watched(Watch(None, check)):
            yield
        if failures:
            pytest.fail(failures[0], pytrace=False)
        if not reports and not self.results:
            said = "This test has a closure_budget marker, and submitted nothing to Ray."
            self._item.warn(pytest.PytestWarning(said))

    def _budget(
        self,
        budget: Size | None = None,
        parts: Mapping[str, Size] | None = None,
        *,
        stored: Size | None = None,
    ) -> Budget:
        return Budget.parse(
            self._default.total_bytes if budget is None else budget,
            self._default.parts if parts is None else parts,
            self._default.stored_bytes if stored is None else stored,
        )

    def _failure(self, report: Report, budget: Budget) -> str:
        """Record the report, and return why the test fails, if it does."""
        numbered = (f"{report.name} #{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([report.name], numbered) if n not in self.results)
        trees = {name: report}
        if report.stored and report.stored_bytes:
            trees[f"{name} (stored)"] = Report(f"The stored data of {report.name}", report.stored)
        try:
            growth = next(filter(None, [self._record(*tree) for tree in trees.items()]), None)
        except FormatError as error:
            return printable(str(error))

        paragraphs: list[str] = []
        if breaches := budget.breaches(report):
            paragraphs += "\n".join(breaches), str(report)
        if growth:
            accept = (
                "That is past its baseline's tolerance. To accept it, run pytest --closure-update."
            )
            paragraphs += str(growth), accept
        if paragraphs:
            paragraphs.append(f"To explore it, open {printable(_saved_page(growth or report))}")
        return "\n\n".join(paragraphs)

    def _record(self, name: str, report: Report) -> Diff | None:
        """Note a size for the baseline, and return how it grew if that is past the tolerance."""
        self.results[name] = {
            "bytes": report.total_bytes,
            "outline": baselines.outline(report.root),
        }
        self._item.user_properties.append((printable(f"closure_bytes:{name}"), report.total_bytes))
        recorded = self._settings.recorded.get(self._item.nodeid, {}).get(name)
        if recorded is None or self._settings.update:
            return None
        older = baselines.as_report(report.name, recorded)
        is_past = report.total_bytes > self._settings.largest_allowed(older.total_bytes)
        return report.diff(older) if is_past else None


def _as_launched(trainable: object) -> Report:
    """A test imports a script, whose code then goes by name. Launched, it goes with its globals."""
    code: Any = layers(routes.as_it_would_go(trainable, "ray")[0])[-1]
    code = code if hasattr(code, "__qualname__") else type(code)
    script = sys.modules.get(getattr(code, "__module__", ""))
    name = code.__qualname__.partition(".")[0]
    if not (script and is_users_module(script.__name__) and is_submitted_by(script, name)):
        return measure(trainable)
    with by_value(script):
        report = measure(trainable)
    note = f"It is measured as {script.__name__} sends it when that is run as a script."
    return dataclasses.replace(report, notes=(*report.notes, note))


def _saved_page(shown: Report | Diff) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="closure-", suffix=".html", delete=False) as file:
        file.write(shown.to_html())
    return file.name
