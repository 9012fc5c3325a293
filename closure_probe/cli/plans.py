"""`closure-probe plan`: plan a script's first search in place of running it."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from closure_probe.api.plans import plan_search
from closure_probe.cli import commands, programs
from closure_probe.cli.programs import UsageError
from closure_probe.cluster import dry_runs
from closure_probe.errors import ClosureProbeError
from closure_probe.report import files
from closure_probe.settings import Settings
from closure_probe.step.prediction.search.plan import Plan


def plan(options: argparse.Namespace) -> int:
    def act(trainable: Any, run: dict[str, Any]) -> Plan | Exception:
        try:
            return plan_search(
                trainable,
                run.get("config") or {},
                resources_per_trial=run.get("resources_per_trial"),
                time_limit=options.time_limit,
            )
        except Exception as error:  # the program must not catch it
            return error

    try:
        output = commands.checked_output(options.output, Path(options.program[0]))
        start = programs.starter(options.program, is_module=options.module is not None)
        settings = Settings(repair=options.repair, leave=tuple(options.leave), are_flags=True)
    except UsageError as error:
        return commands.complain(str(error))
    with contextlib.redirect_stdout(sys.stderr):  # the standard output is the plan's
        found = dry_runs.at_first_search(start, settings, act)
    if found is None:
        return commands.complain("the program started no search, so there is no plan.")
    if isinstance(found, Exception):
        print(
            found if isinstance(found, ClosureProbeError) else f"Planning failed: {found}",
            file=sys.stderr,
        )
        return commands.BAD_USAGE
    print(found.to_text(options.memory))
    if output:
        files.write_atomically(output, found.to_html(options.memory))
    return commands.OVER_BUDGET if found.largest_bytes > options.memory else 0
