"""The report as plain ASCII, to be read in a log, a traceback or a test's failure."""

from __future__ import annotations

import itertools
import re
import textwrap

from closure_probe import paths
from closure_probe.sizes import format_apart, format_size
from closure_probe.tree import STORED, Finding, Measurement, Node

MAX_LINES = 40

_WIDTH = 100
_PATH_WIDTH = 56
_WHAT_WIDTH = 60
_LAST_CLAUSE = re.compile(r", (?:(?!, )[^]])*$")
_LONGEST_PATH = 240
_FEWEST_LINES = 12


def printable(text: str) -> str:
    """Escape all but printable ASCII, so that a name can neither break nor drive a console."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(c if " " <= c <= "~" else c.encode("unicode_escape").decode() for c in text)


def render(report: Measurement, max_lines: int | None = MAX_LINES) -> str:
    if max_lines is not None and max_lines < _FEWEST_LINES:
        raise ValueError(f"max_lines must be None or at least {_FEWEST_LINES}, not {max_lines}.")
    head = [*_headline(report), ""]
    room = None if max_lines is None else max_lines - len(head)
    table = _culprit_table(report, None if room is None else room // 2)
    advice = _advice(report, None if room is None else room - len(table) - 2)
    return "\n".join([*head, *table, *(["", "What to do", *advice] if advice else [])])


def _headline(report: Measurement) -> list[str]:
    name = paths.shorten(printable(report.name), 40)
    total, budget = report.total_bytes, report.budget_bytes
    if budget is None:
        verdict = format_size(total)
    else:
        shown, allowed = format_apart(total, budget)
        verdict = f"{shown}, {'over' if total > budget else 'within'} the budget of {allowed}"
    partial = ", without what cannot be pickled" if _is_partial(report) else ""
    return [
        f"{name} pickles to {verdict}{partial}.",
        f"Ray's limit is {format_size(report.limit_bytes)}, "
        "and from two trials on it counts the trainable twice.",
    ]


def _is_partial(report: Measurement) -> bool:
    return any(finding.code == "unpicklable" for finding in report.findings)


def _culprit_table(report: Measurement, room: int | None) -> list[str]:
    whole = report.total_bytes + (report.param_space.bytes if report.param_space else 0)
    names = [paths.shorten(printable(node.path), _PATH_WIDTH) for node in report.culprits]
    width = max(map(len, names), default=0)

    def row(size: int, text: str) -> str:
        return f"  {format_size(size):>10} {size / max(whole, 1):>4.0%}  {text}"

    notes = []
    if stored := [node.path for node in report.root.children if node.kind == STORED]:
        listed = paths.shorten(printable(", ".join(stored)), 50)
        notes.append(f"  Already in the object store, and not counted: {listed}")

    lines: list[str] = []
    rest = whole
    for node, name in zip(report.culprits, names, strict=True):
        block = [row(node.bytes, f"{name:<{width}}  {_what(node)}"), *_sharing(node)]
        if room is not None and len(lines) + len(block) + len(notes) + 1 > room:
            break
        lines += block
        rest -= node.bytes
    if rest:
        lines.append(row(rest, "(everything else)"))
    return lines + notes


def _what(node: Node) -> str:
    """The type, and as many of the summary's clauses as fit."""
    what = printable(f"{node.type_name}: {node.summary}" if node.summary else node.type_name)
    while len(what) > _WHAT_WIDTH and (shorter := _LAST_CLAUSE.sub("", what)) != what:
        what = shorter
    return paths.shorten(what, _WHAT_WIDTH)


def _sharing(node: Node) -> list[str]:
    if node.retained_bytes >= node.bytes / 2:
        return []
    outside = [path for path in node.also_at if not paths.is_within(path, node.path)]
    if not outside:
        note = f"its contents are shared: dropping it saves only {format_size(node.retained_bytes)}"
    else:
        other = paths.shorten(printable(outside[0]), _PATH_WIDTH)
        more = f" and {len(outside) - 1} more" if len(outside) > 1 else ""
        note = f"also at {other}{more}: dropping {'any' if more else 'either'} one saves nothing"
    return [" " * 21 + note]


def _advice(report: Measurement, room: int | None) -> list[str]:
    """Every finding in full if there is room. If not, as many as fit, and the rest by path."""
    closing = _wrap(_general_advice(report), "  - ")
    findings = report.findings
    if room is None:
        return [*itertools.chain.from_iterable(map(_in_full, findings)), *closing]
    told: set[tuple[str, int]] = set()
    if findings and room < 8:
        closing = []
    room -= len(closing)
    lines: list[str] = []
    for position, finding in enumerate(findings):
        left = len(findings) - position - 1
        block = _in_full(finding)
        # The first is always in full if it fits; others must leave a line for each that follows.
        crowded = len(lines) + len(block) + (left if position else min(left, 1)) > room
        if crowded or (finding.saves_bytes and (finding.path, finding.saves_bytes) in told):
            block = [_heading(finding)]
        told.add((finding.path, finding.saves_bytes))
        if len(lines) + len(block) + min(left, 1) > room:
            lines.append(f"  - ... and {left + 1:,} more in report.findings")
            break
        lines += block
    return lines + closing


def _heading(finding: Finding) -> str:
    saves = f", saves {format_size(finding.saves_bytes)}" if finding.saves_bytes else ""
    return f"  - {paths.shorten(printable(finding.path), _LONGEST_PATH)} [{finding.code}{saves}]"


def _in_full(finding: Finding) -> list[str]:
    message = finding.message if finding.message.endswith(".") else f"{finding.message}."
    text = f"{paths.shorten(message, 400)} {paths.shorten(finding.fix, 400)}"
    return [_heading(finding), *_wrap(text, "    ")]


def _general_advice(report: Measurement) -> str:
    allowed = report.limit_bytes // 10 if report.budget_bytes is None else report.budget_bytes
    if report.total_bytes <= allowed or _is_partial(report):
        return ""
    return (
        "To run it unchanged, submit it inside `with closure_probe.guard():`, which by default "
        "moves the weight to the object store. To make it smaller, load the data above inside "
        "the trainable, or pass it through tune.with_parameters and stop capturing it."
    )


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
