"""A memory trace as plain text."""

from __future__ import annotations

import dataclasses
import os

from closure_probe import paths
from closure_probe.paths import printable
from closure_probe.report.text import MAX_LINES, advice_lines
from closure_probe.sizes import format_size
from closure_probe.tree import Finding
from closure_probe.usage import Line, Usage

UNSEEN = (
    "Only what torch allocates for this thread is seen: not other threads' memory, nor NumPy's."
)

_MOST_LINES = 8
_MOST_MODULES = 4


def render(usage: Usage) -> str:
    main = usage.devices[0]
    live = sum(line.bytes for line in main.lines)

    def row(size: int, text: str) -> str:
        return f"  {format_size(size):>10} {size / live:>4.0%}  {text}".rstrip()

    lines = list(map(printable, headline(usage)))
    shown = [line for line in main.lines[:_MOST_LINES] if line.bytes * 200 >= live]
    if shown:
        width = max(len(printable(where(line))) for line in shown)
        lines += "", f"{moment(usage)}, by line"
        for line in shown:
            source = paths.shorten(printable(line.source), max(80 - width, 30))
            phase = "  (in backward)" if line.backward_bytes * 2 > line.bytes else ""
            lines.append(row(line.bytes, f"{printable(where(line)):<{width}}  {source}{phase}"))
        if rest := live - sum(line.bytes for line in shown):
            lines.append(row(rest, "(everything else)"))
    if modules := [m for m in main.modules[:_MOST_MODULES] if m.bytes * 200 >= live]:
        lines += (
            "",
            "By module",
            *(row(m.bytes, paths.shorten(printable(m.name), 80)) for m in modules),
        )
    if usage.findings:
        lines += "", "What to do", *advice_lines(findings(usage), MAX_LINES - len(lines) - 4)
    return "\n".join([*lines, "", UNSEEN])


def headline(usage: Usage) -> list[str]:
    main, *others = usage.devices
    start = f"the {format_size(main.baseline_bytes)} at " if main.baseline_bytes else ""
    sentences = [
        f"The peak on {main.device} was {format_size(main.peak_bytes)} above {start}the start."
    ]
    if failure := usage.failure:
        asked = f", which asked for {format_size(failure.bytes)}" if failure.bytes else ""
        phase = "in the backward pass of" if failure.backward_bytes else "at"
        source = paths.shorten(failure.source, 94)
        sentences[:0] = f"Memory ran out {phase} {where(failure)}{asked}:", f"    {source}"
    if main.unused_bytes is not None:
        sentences.append(f"Another {format_size(main.unused_bytes)} was reserved and unused.")
    if others:
        sentences.append(
            " ".join(f"On {o.device} it was {format_size(o.peak_bytes)}." for o in others)
        )
    return sentences + [f"Some allocations were missed. {gap}" for gap in usage.gaps]


def moment(usage: Usage) -> str:
    return "Live when it ran out" if usage.failure else "Live at the peak"


def where(line: Line) -> str:
    return f"{_short(line.filename)}:{line.lineno}"


def findings(usage: Usage) -> list[Finding]:
    return [dataclasses.replace(finding, path=_short(finding.path)) for finding in usage.findings]


def _short(path: str) -> str:
    """The file and its folder."""
    return os.sep.join(path.split(os.sep)[-2:])
