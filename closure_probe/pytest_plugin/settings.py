"""The plugin's options. Each is a flag and an ini key, and the flag wins."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest

from closure_probe.pytest_plugin import baselines
from closure_probe.settings import DEFAULT_BUDGET
from closure_probe.sizes import parse_size

T = TypeVar("T")

_OPTIONS = {
    "closure_budget": ("SIZE", DEFAULT_BUDGET, "the budget where a test gives none"),
    "closure_stored_budget": ("SIZE", "none", "the same, for data that Ray stores by itself"),
    "closure_baseline": ("FILE", "closure-baseline.json", "the file of recorded sizes"),
    "closure_tolerance": ("GROWTH", "5%", "how far a closure may outgrow its baseline"),
}


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("closure_probe", "closure size budgets")
    for key, (metavar, default, meaning) in _OPTIONS.items():
        summary = f"{meaning} (default: {default})"
        group.addoption(_flag(key), metavar=metavar, help=summary.replace("%", "%%"))
        parser.addini(key, summary, default=default)
    group.addoption(
        "--closure-update", action="store_true", help="record the sizes as the baseline"
    )


@dataclass(frozen=True)
class PluginSettings:
    budget_bytes: int
    stored_bytes: int | None
    baseline: Path
    largest_allowed: Callable[[int], int]
    """From a recorded size to the largest that passes."""
    update: bool

    @classmethod
    def read(cls, config: pytest.Config) -> PluginSettings:
        def setting(key: str, parse: Callable[[str], T]) -> T:
            given = config.getoption(key)
            try:
                return parse(str(config.getini(key) if given is None else given))
            except ValueError as error:
                raise pytest.UsageError(
                    f"{key if given is None else _flag(key)}: {error}"
                ) from None

        base = (
            config.invocation_params.dir
            if config.getoption("closure_baseline")
            else config.rootpath
        )
        return cls(
            setting("closure_budget", parse_size),
            setting("closure_stored_budget", lambda s: None if s == "none" else parse_size(s)),
            setting("closure_baseline", base.joinpath),
            setting("closure_tolerance", baselines.parse_tolerance),
            config.getoption("closure_update"),
        )

    @functools.cached_property
    def recorded(self) -> baselines.Baselines:
        return baselines.read(self.baseline)
