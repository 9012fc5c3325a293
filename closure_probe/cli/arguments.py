"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from closure_probe import routes, settings
from closure_probe.sizes import parse_size
from closure_probe.version import __version__

_EPILOG = """exit codes:
  0  done, and within any budget that was given
  1  over a budget, unpicklable, or a config that does not fit
  2  bad usage, or a file that cannot be read
`run` exits as the program does, unless it is a --dry-run."""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        settings.is_off()
        if options.budget is None:
            options.budget = settings.budget_from_environment()
    except ValueError as error:
        parser.error(str(error))
    if options.command in ("run", "plan"):
        options.program = (options.module or []) + options.program
        if options.program[:1] == ["--"]:
            del options.program[0]
        if not options.program:
            parser.error(f"{options.command} needs a script, or -m and a module")
        if options.stored_budget is not None and not options.dry_run:
            parser.error("run takes --stored-budget only with --dry-run")
    if options.output and options.format is None:
        by_suffix = {".json": "json", ".html": "html", ".htm": "html"}
        options.format = by_suffix.get(options.output.suffix.lower(), "text")
    return options


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--budget", type=_size, metavar="SIZE", help="such as 10MB or '1.5 GiB'")
    shared.add_argument(
        "--stored-budget", type=_size, metavar="SIZE", help="for data that Ray stores by itself"
    )
    shared.add_argument(
        "--format", choices=("text", "json", "html"), help="default: by -o's suffix, or text"
    )
    shared.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the report there")

    parser = argparse.ArgumentParser(
        prog="closure-probe",
        description="Find out what a Ray trainable, task or actor drags along.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, parents=[shared], help=summary, description=summary, allow_abbrev=False
        )

    run = command("run", "run an unchanged program inside a guard")
    run.add_argument(
        "--on-oversize", choices=get_args(settings.OnOversize), help="default: offload"
    )
    memory = run.add_mutually_exclusive_group()
    memory.add_argument(
        "--no-copy-on-write", action="store_true", help="give each trial a full copy"
    )
    memory.add_argument("--share", action="store_true", help="also share what Ray stores by itself")
    run.add_argument("--trace-memory", action="store_true", help="explain out-of-memory in trials")
    run.add_argument(
        "--dry-run", action="store_true", help="report the first submission, and start nothing"
    )
    _add_program(run)

    summary = "plan the memory of a program's first search, and run no trial"
    plan = commands.add_parser("plan", help=summary, description=summary, allow_abbrev=False)
    plan.add_argument("--memory", type=_size, required=True, metavar="SIZE", help="such as 16GiB")
    plan.add_argument("--time-limit", type=float, default=60, metavar="SECONDS", help="for one run")
    plan.add_argument("--total-time", type=float, default=300, metavar="SECONDS", help="for all")
    plan.add_argument("-o", "--output", type=Path, metavar="FILE", help="also write the page there")
    plan.set_defaults(budget=None, stored_budget=None, format="html")
    _add_program(plan)

    measure = command("measure", "measure an object in a module or a file")
    measure.add_argument(
        "target", help="module:name or file.py:name; it may have dots, and end in ()"
    )
    measure.add_argument("--memory", action="store_true", help="also give sizes in memory")

    measure.add_argument(
        "--pickler", choices=get_args(routes.Pickler), default="ray", help="whose rules to follow"
    )

    command("explain", "break down a saved file without running it").add_argument("file", type=Path)
    command("show", "show a saved report").add_argument("file", type=Path)
    diff = command("diff", "compare two saved reports")
    diff.add_argument("older", type=Path)
    diff.add_argument("file", type=Path, metavar="newer")
    return parser


def _add_program(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--repair", action="store_true", help="rebuild, or leave behind, what cannot travel"
    )
    command.add_argument(
        "--leave", action="append", default=[], metavar="PATTERN", help="leave these paths behind"
    )
    command.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments"
    )
    command.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script.py ARG...",
        help="a script and its arguments",
    )
