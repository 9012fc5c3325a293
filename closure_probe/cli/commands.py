"""What each command does."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import dataclasses
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from closure_probe.api.guards import Guard
from closure_probe.api.plans import plan_search
from closure_probe.cli import programs, terminal
from closure_probe.cli.programs import UsageError
from closure_probe.cluster import dry_runs
from closure_probe.display import printable
from closure_probe.errors import ClosureProbeError
from closure_probe.guards import tracebacks
from closure_probe.guards.measuring import explain_file, measure, open_pickle
from closure_probe.guards.session import SESSION
from closure_probe.predict.plan import Plan, everything_fits
from closure_probe.report import Diff, Report, files
from closure_probe.settings import Settings
from closure_probe.sizes import format_apart

__all__ = ["OVER_BUDGET", "UsageError", "complain", "inspect", "run"]

OVER_BUDGET, BAD_USAGE = 1, 2


def complain(message: str) -> int:
    print(f"closure-probe: {printable(message)}", file=sys.stderr)
    return BAD_USAGE


def inspect(options: argparse.Namespace) -> int:
    """Run `measure`, `explain`, `show` or `diff`: write one report, and return the exit code."""
    output = checked_output(options.output, *_inputs(options))
    report = _report(options)
    if options.budget is not None:
        report = dataclasses.replace(report, budget_bytes=options.budget)
    shown = report.diff(Report.load(options.older)) if options.command == "diff" else report
    _write(shown, options.format, output, sys.stdout)
    is_over = _is_over(report, options)
    is_broken = options.command == "measure" and report.paths_with("unpicklable")
    return OVER_BUDGET if is_over or is_broken else 0


def _inputs(options: argparse.Namespace) -> list[Path]:
    if options.command == "measure":
        return [Path(options.target.rpartition(":")[0])]
    return [options.file, options.older] if options.command == "diff" else [options.file]


def _report(options: argparse.Namespace) -> Report:
    if options.command == "measure":
        obj = programs.load(options.target)
        with terminal.progress(lambda: f"Measuring {options.target}"):
            return measure(obj, memory=options.memory, pickler=options.pickler)
    if options.command != "explain":
        return Report.load(options.file)
    with open_pickle(options.file) as file:
        size = max(options.file.stat().st_size, 1)

        def status() -> str:
            return f"Reading {options.file}: {os.lseek(file.fileno(), 0, os.SEEK_CUR) / size:.0%}"

        with terminal.progress(status):
            return explain_file(file)


def run(options: argparse.Namespace) -> int:
    try:
        output = checked_output(options.output, Path(options.program[0]))
        start = programs.starter(options.program, is_module=options.module is not None)
        settings = Settings(
            options.budget,
            options.on_oversize,
            copy_on_write=not options.no_copy_on_write,
            trace_memory=options.trace_memory,
            repair=options.repair,
            leave=tuple(options.leave),
            share=options.share,
            are_flags=True,
        )
        guard = SESSION.installed.enter_context(Guard(settings))
    except (UsageError, ImportError) as error:
        return complain(str(error))
    if options.dry_run:
        return _dry_run(start, options, output)
    if options.format:
        atexit.register(_write_all, guard.reports, options.format, output, os.getpid())
    try:
        start()
    except Exception as error:
        tracebacks.add_path(error)
        raise
    return 0


def _dry_run(start: Callable[[], object], options: argparse.Namespace, output: Path | None) -> int:
    report = dry_runs.first_report(start)
    if report is None:
        return complain("the program submitted nothing to Ray, so there is no report.")
    _write(report, options.format, output, sys.stdout)
    return OVER_BUDGET if _is_over(report, options) or report.paths_with("unpicklable") else 0


def _is_over(report: Report, options: argparse.Namespace) -> bool:
    """Whether it is over either budget. An excess of stored data is also said, on stderr."""
    if options.stored_budget is not None and report.stored_bytes > options.stored_budget:
        sizes = format_apart(report.stored_bytes, options.stored_budget)
        complain("the stored data is {}, over its budget of {}.".format(*sizes))
        return True
    return options.budget is not None and report.total_bytes > options.budget


def _write_all(reports: list[Report], form: str, output: Path | None, pid: int) -> None:
    """Write every report at exit, unless in a forked child. The second goes to `name-2.json`."""
    if pid != os.getpid():
        return
    if not reports:
        complain("the program submitted nothing to Ray, so there is no report.")
    for number, report in enumerate(reports, 1):
        numbered = output and output.with_stem(f"{output.stem}-{number}")
        _write(report, form, output if number == 1 else numbered, sys.stderr)


def checked_output(output: Path | None, *inputs: Path) -> Path | None:
    """The path for `-o`, checked before the work and not after it.

    It is absolute, since the program may change directory meanwhile.
    """
    if output is None:
        return None
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"-o needs a file in a folder that exists, and {output} is not one.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise UsageError(f"-o would overwrite {output}, which is this command's input.")
    return output.absolute()


def _write(shown: Report | Diff, form: str | None, output: Path | None, stream: TextIO) -> None:
    if form == "json":
        text = files.as_json(shown.to_dict())
    elif form == "html":
        text = shown.to_html()
    else:
        text = f"{shown}\n" if output else f"{terminal.coloured(str(shown), stream)}\n"
    if output:
        files.write_atomically(output, text)
    else:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # as the standard error has it
        stream.write(text)
        stream.flush()


# `closure-probe plan`: plan a script's first search in place of running it.


def plan(options: argparse.Namespace) -> int:
    def act(trainable: Any, run: dict[str, Any]) -> Plan | Exception:
        try:
            return plan_search(
                trainable,
                run.get("config") or {},
                resources_per_trial=run.get("resources_per_trial"),
                scheduler=run.get("scheduler"),
                search_alg=run.get("search_alg"),
                time_limit=options.time_limit,
                total_time=options.total_time,
            )
        except Exception as error:  # the program must not catch it
            return error

    try:
        output = checked_output(options.output, Path(options.program[0]))
        start = programs.starter(options.program, is_module=options.module is not None)
        settings = Settings(repair=options.repair, leave=tuple(options.leave), are_flags=True)
    except UsageError as error:
        return complain(str(error))
    with contextlib.redirect_stdout(sys.stderr):  # the standard output is the plan's
        found = dry_runs.at_first_search(start, settings, act)
    if found is None:
        return complain("the program started no search and no Trainer, so there is no plan.")
    if isinstance(found, Exception):
        print(
            found if isinstance(found, ClosureProbeError) else f"Planning failed: {found}",
            file=sys.stderr,
        )
        return BAD_USAGE
    print(found.to_text(options.memory))
    if output:
        files.write_atomically(output, found.to_html(options.memory))
    return 0 if everything_fits(found, options.memory) else OVER_BUDGET
