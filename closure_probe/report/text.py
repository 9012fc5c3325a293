"""The report as plain text, to be read in a log, a traceback or a test's failure."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Sequence

from closure_probe.display import columns_of, padded, printable, shorten
from closure_probe.legacy.reports import wording_of
from closure_probe.report.changes import Change, Comparison
from closure_probe.sizes import format_apart, format_change, format_size
from closure_probe.tree import STORED, Finding, Measurement, Node

MAX_LINES = 40

_WIDTH = 100
_PATH_WIDTH = 56
_WHAT_WIDTH = 60
_LAST_CLAUSE = re.compile(r", (?:(?!, )[^]])*$")
_LONGEST_PATH = 240
_FEWEST_LINES = 12
_MOST_REPAIRS = 8
_MOST_NOTES = 4
_WORTH_SHARING = 10**7


def render(report: Measurement, max_lines: int | None = MAX_LINES) -> str:
    if max_lines is not None and max_lines < _FEWEST_LINES:
        raise ValueError(f"max_lines must be None or at least {_FEWEST_LINES}, not {max_lines}.")
    head = [*map(printable, headline(report)), ""]
    room = None if max_lines is None else max_lines - len(head)
    stored = _stored_table(report, None if room is None else room // 8)
    table = _culprit_table(report, None if room is None else (room - len(stored)) // 2) + stored
    advice = advice_lines(
        report.findings, None if room is None else room - len(table) - 2, _general_advice(report)
    )
    lines = [*head, *table, *(["", "What to do", *advice] if advice else [])]
    return "\n".join(lines[:max_lines])


def render_diff(comparison: Comparison) -> str:
    changes = comparison.changes[: MAX_LINES - 3]
    names = [shorten(printable(change.path), _PATH_WIDTH) for change in changes]
    width = max(map(columns_of, names), default=0)
    lines = [
        f"  {format_change(change.delta_bytes):>11}  {padded(name, width)}  "
        + before_and_after(change)
        for change, name in zip(changes, names, strict=True)
    ]
    if more := len(comparison.changes) - len(changes):
        lines.append(f"  ... and {more:,} more in .changes")
    return "\n".join([printable(diff_headline(comparison)), *([""] if lines else []), *lines])


def diff_headline(comparison: Comparison) -> str:
    name, delta = shorten(comparison.newer.name, 40), comparison.delta_bytes
    before, after = format_apart(comparison.older.total_bytes, comparison.newer.total_bytes)
    if not delta:
        return f"{name} stayed at {after}."
    trend = "grew" if delta > 0 else "shrank"
    return f"{name} {trend} by {format_size(abs(delta))}, from {before} to {after}."


def before_and_after(change: Change) -> str:
    if change.older_bytes is None:
        return "new"
    if change.newer_bytes is None:
        return "gone"
    return "from {} to {}".format(*format_apart(change.older_bytes, change.newer_bytes))


def headline(report: Measurement) -> list[str]:
    name = shorten(report.name, 40)
    total, budget = report.total_bytes, report.budget_bytes
    if budget is None:
        verdict = format_size(total)
    else:
        shown, allowed = format_apart(total, budget)
        verdict = f"{shown}, {'over' if total > budget else 'within'} the budget of {allowed}"
    partial = ", without what cannot be pickled" if _is_partial(report) else ""
    verb = "holds" if report.subject == "file" else "pickles to"
    context = wording_of(report).context.replace("{limit}", format_size(report.limit_bytes))
    return [f"{name} {verb} {verdict}{partial}.", context]


def _is_partial(report: Measurement) -> bool:
    return bool(report.paths_with("unpicklable"))


def _culprit_table(report: Measurement, room: int | None) -> list[str]:
    whole = report.total_bytes + (report.param_space.bytes if report.param_space else 0)
    names = [shorten(printable(node.path), _PATH_WIDTH) for node in report.culprits]
    width = max(map(columns_of, names), default=0)

    notes = []
    if stored := [node.path for node in report.root.children if node.kind == STORED]:
        listed = shorten(printable(", ".join(stored)), 50)
        notes.append(f"  Already in the object store, and not counted: {listed}")

    if _is_over(report) and wording_of(report).maps:
        notes += _wrap(f"Offloaded, workers on a node {sharing(report, report.culprits)}", "  ")
    notes += itertools.chain.from_iterable(_wrap(note, "  ") for note in report.notes[:_MOST_NOTES])
    for title, found in (("Rebuilt", report.rebuilt), ("Left behind", report.left_behind)):
        if found:
            most = len(found) if room is None else _MOST_REPAIRS
            notes += _wrap(f"{title}: {enumerated(found, most)}", "  ")

    lines: list[str] = []
    rest = whole
    for node, name in zip(report.culprits, names, strict=True):
        block = [
            _row(node.bytes, whole, f"{padded(name, width)}  {printable(what(node))}"),
            *_sharing(node),
        ]
        if room is not None and len(lines) + len(block) + len(notes) + 1 > room:
            break
        lines += block
        rest -= node.bytes
    if rest:
        lines.append(_row(rest, whole, "(everything else)"))
    return lines + notes


def _stored_table(report: Measurement, most_rows: int | None) -> list[str]:
    """The data that Ray stores by itself, and what `share=True` would save."""
    lines: list[str] = []
    if report.stored_bytes:
        nodes = report.stored_culprits[:most_rows]
        names = [shorten(printable(node.path), _PATH_WIDTH) for node in nodes]
        width = max(map(columns_of, names), default=0)
        lines += "", stored_headline(report)
        lines += (
            _row(node.bytes, report.stored_bytes, f"{padded(name, width)}  {printable(what(node))}")
            for node, name in zip(nodes, names, strict=True)
        )
    return lines + _wrap(share_offer(report) or "", "  ")


def stored_headline(report: Measurement) -> str:
    copied = report.stored_bytes - (report.stored.shared_bytes if report.stored else 0)
    return (
        f"It also brings {format_size(report.stored_bytes)} that Ray stores apart. "
        f"Each worker that loads this copies {format_size(copied)}."
    )


def share_offer(report: Measurement) -> str | None:
    """Offer `share=True` where it would save much."""
    if report.share_saves_bytes < _WORTH_SHARING:
        return None
    has_parameters = any(node.kind == STORED for node in report.root.children)
    where = ", around the call of tune.with_parameters," if has_parameters else ""
    return (
        f"guard(share=True){where} would save each worker {format_size(report.share_saves_bytes)}. "
        "Without it, workers copy the tensors that Ray stores, and any under 64 KiB."
    )


def _row(size: int, whole: int, text: str) -> str:
    return f"  {format_size(size):>10} {size / max(whole, 1):>4.0%}  {text}"


def enumerated(found: Sequence[str], most: int) -> str:
    """The first few of some paths, and how many follow."""
    shown = ", ".join(shorten(path, _PATH_WIDTH) for path in found[:most])
    return shown + (f" and {len(found) - most:,} more" if len(found) > most else "")


def sharing(report: Measurement, nodes: Sequence[Node]) -> str:
    """Say how much of each node offloaded workers share, and why not more.

    The words follow "workers", as in "share all of x; none of y."
    """
    groups: dict[str, list[str]] = {}
    for node in nodes:
        share = node.shared_bytes / max(node.bytes, 1)
        amount = "all" if share >= 0.95 else "none" if share < 0.05 else f"{share:.0%}"
        groups.setdefault(amount, []).append(node.path)
    said = (f"{amount} of {enumerated(found, 3)}" for amount, found in groups.items())
    return f"share {'; '.join(said) or 'nothing'}. {wording_of(report).unshared}".strip()


def what(node: Node, width: int | None = _WHAT_WIDTH) -> str:
    """The type, and as many of the summary's clauses as fit."""
    words = f"{node.type_name}: {node.summary}" if node.summary else node.type_name
    if width is None:
        return words
    while len(words) > width and (shorter := _LAST_CLAUSE.sub("", words)) != words:
        words = shorter
    return shorten(words, width)


def _sharing(node: Node) -> list[str]:
    if node.retained_bytes >= node.bytes / 2:
        return []
    outside = node.other_holders
    if not outside:
        note = f"its contents are shared: dropping it saves only {format_size(node.retained_bytes)}"
    else:
        other = shorten(printable(outside[0]), _PATH_WIDTH)
        more = f" and {len(outside) - 1} more" if len(outside) > 1 else ""
        note = f"also at {other}{more}: dropping {'any' if more else 'either'} one saves nothing"
    return [" " * 21 + note]


def advice_lines(
    findings: Sequence[Finding], room: int | None, general: Sequence[str] = ()
) -> list[str]:
    """The findings as at most `room` lines of text, followed by the `general` advice.

    A finding is shown with its fix or not at all. Those that do not fit are counted.
    """
    closing = [line for text in general for line in _wrap(text, "  - ")]
    if room is None:
        return [*itertools.chain.from_iterable(map(_in_full, findings)), *closing]
    if findings and general and room < len(closing) + len(_in_full(findings[0])) + 1:
        return advice_lines(findings, room, general[:-1])
    lines: list[str] = []
    for position, finding in enumerate(findings):
        left, block = len(findings) - position, _in_full(finding)
        if len(lines) + len(block) + (left > 1) > room - len(closing):
            more = "more " if position else ""
            lines.append(f"  - ... and {left:,} {more}in .findings, or in .to_text(None)")
            break
        lines += block
    return lines + closing


def _heading(finding: Finding) -> str:
    saves = f", saves {format_size(finding.saves_bytes)}" if finding.saves_bytes else ""
    return f"  - {shorten(printable(finding.path), _LONGEST_PATH)} [{finding.code}{saves}]"


def _in_full(finding: Finding) -> list[str]:
    message = finding.message if finding.message.endswith(".") else f"{finding.message}."
    text = f"{shorten(message, 400)} {shorten(finding.fix, 600)}"
    return [_heading(finding), *_wrap(text, "    ")]


def _general_advice(report: Measurement) -> list[str]:
    is_large = _is_over(report) or (report.remaining_bytes or 0) > _allowed(report)
    return [outlook(report), wording_of(report).remedy] if is_large else [outlook(report)]


def outlook(report: Measurement) -> str:
    """Say what would remain after all fixes, and whether that is enough. It may be empty."""
    remaining, accepted = report.remaining_bytes, report.accepted_bytes
    if remaining is None or not (_is_over(report) or _is_partial(report)):
        return ""
    budget = "the usual budget" if report.budget_bytes is None else "the budget"
    bounds = {f"{budget} of {format_size(_allowed(report))}": _allowed(report)}
    if accepted is not None:
        bounds[f"the {format_size(accepted)} that Ray takes in any run"] = accepted
    over = " and ".join(name for name, size in bounds.items() if remaining > size)
    within = " and ".join(name for name, size in bounds.items() if remaining <= size)
    left = f"about {format_size(remaining)} would remain"
    if not over:
        return f"With these fixes, {left}, which is within {within}."
    but = f", but within {within}" if within else ""
    return f"These fixes are not enough: {left}, still over {over}{but}."


def _is_over(report: Measurement) -> bool:
    return report.total_bytes > _allowed(report) and not _is_partial(report)


def _allowed(report: Measurement) -> int:
    return report.limit_bytes // 10 if report.budget_bytes is None else report.budget_bytes


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
