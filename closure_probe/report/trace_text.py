"""A memory trace as plain text."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import textwrap
from collections.abc import Iterator, Sequence

from closure_probe.display import printable, shorten
from closure_probe.report.text import advice_lines
from closure_probe.sizes import format_size
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, TensorUse, Usage

UNSEEN = (
    "Only what torch allocates for this thread is seen: not other threads' memory, nor NumPy's."
)
CHOICES = "Choices, if it has to be smaller"

_WIDTH = 100
_MOST_LINES, _MOST_INNER_LINES, _MOST_TENSORS, _MOST_MODULES, _MOST_FINDINGS = 8, 3, 5, 4, 5

SizedText = tuple[int, str]


def render(usage: Usage) -> str:
    return "\n".join([*map(printable, headline(usage)), *details(usage), "", UNSEEN])


def details(usage: Usage) -> list[str]:
    """The lines between the headline and the closing note: roles, tables and advice."""
    main = usage.devices[0]
    live = sum(line.bytes for line in main.lines)

    def section(title: str, rows: Sequence[SizedText]) -> list[str]:
        cells = (f"{format_size(size):>10} {size / live:>4.0%}" if size else "" for size, _ in rows)
        lines = (
            f"  {cell:15}  {text}".rstrip() for cell, (_, text) in zip(cells, rows, strict=True)
        )
        return ["", title, *lines] if rows else []

    by_role = ", ".join(f"{role} {format_size(size)}" for role, size in main.parts.items())
    modules = [m for m in rolled_modules(main)[:_MOST_MODULES] if m.bytes * 50 >= live]
    tensors = [tensor for tensor in main.tensors[:_MOST_TENSORS] if tensor.bytes * 50 >= live]
    return [
        *textwrap.wrap(by_role and f"By role: {by_role}.", _WIDTH, subsequent_indent="  "),
        *section(f"{live_title(usage)}, by line", list(_line_rows(main.lines, live))),
        *section(
            "The largest tensors", [row for tensor in tensors for row in _tensor_rows(tensor)]
        ),
        *section("By module", [(m.bytes, shorten(printable(m.name), 80)) for m in modules]),
        *_advice("What to do", [finding for finding in findings(usage) if not finding.is_choice]),
        *_advice(CHOICES, [finding for finding in findings(usage) if finding.is_choice]),
    ]


def _line_rows(lines: Sequence[Line], live: int) -> Iterator[SizedText]:
    shown = [line for line in lines[:_MOST_LINES] if line.bytes * 200 >= live]
    width = max((len(printable(where(line))) for line in shown), default=0)
    for line in shown:
        yield line.bytes, _quoted(line, width)
        for inner in line.inner[:_MOST_INNER_LINES]:
            if inner.bytes * 20 >= live:
                yield inner.bytes, f"  in {_quoted(inner, 0)}"
    if shown and (rest := live - sum(line.bytes for line in shown)):
        yield rest, "(everything else)"


def _quoted(line: Line, width: int) -> str:
    name = f"{printable(where(line)):<{width}}"
    source = shorten(printable(line.source), max(80 - len(name), 56))
    return f"{name}  {source}{'  (in backward)' if line.backward_bytes * 2 > line.bytes else ''}"


def _tensor_rows(use: TensorUse) -> Iterator[SizedText]:
    source = where(use.line.inner[0] if use.line.inner else use.line)
    origin = printable(shorten(use.module.split(".", 1)[-1], 48) or source)
    operator = printable(use.operator.removeprefix("aten::"))
    yield use.bytes, f"{form(use)}  {use.role}  {operator}  {origin}"
    if use.held_by and use.role not in ("weights", "gradients", "optimizer"):
        yield 0, f"  held by {shorten(printable(holder(use)), 100)}"


def form(use: TensorUse) -> str:
    shape = "raw memory" if use.shape is None else f"{use.dtype} {list(use.shape)}"
    return f"{use.count:,} x {shape}" if use.count > 1 else shape


def holder(use: TensorUse) -> str:
    growth = f", which gains {format_size(use.bytes_per_pass)} on each pass"
    return use.held_by + (growth if use.bytes_per_pass else "")


def rolled_modules(use: DeviceUse) -> list[ModuleUse]:
    """The modules, with repeated layers as one. Largest first."""
    alike = collections.defaultdict(list)
    for module in use.modules:
        alike[re.sub(r"\[\d+\]", "[*]", module.name)].append(module)
    rolled = (
        ModuleUse(name, sum(m.bytes for m in group)) if len(group) > 1 else group[0]
        for name, group in alike.items()
    )
    return sorted(rolled, key=lambda module: -module.bytes)


def _advice(title: str, findings: Sequence[Finding]) -> list[str]:
    lines = advice_lines(findings[:_MOST_FINDINGS], None)
    if rest := findings[_MOST_FINDINGS:]:
        lines.append(f"  - ... and {len(rest):,} more in .findings")
    return ["", title, *lines] if lines else []


def headline(usage: Usage) -> list[str]:
    main, *others = usage.devices
    start = f"the {format_size(main.baseline_bytes)} at " if main.baseline_bytes else ""
    sentences = [
        f"The peak on {main.device} was {format_size(main.peak_bytes)} above {start}the start."
    ]
    if not (main.peak_bytes or main.timeline or usage.failure):
        sentences = ["No memory of torch's was seen."]
    if failure := usage.failure:
        asked = f", which asked for {format_size(failure.bytes)}" if failure.bytes else ""
        phase = "in the backward pass of" if failure.backward_bytes else "at"
        source = shorten(failure.source, 94)
        sentences[:0] = f"Memory ran out {phase} {where(failure)}{asked}:", f"    {source}"
        sentences[2:2] = (f"    in {_quoted(inner, 0)}" for inner in failure.inner)
    if main.unused_bytes is not None:
        sentences.append(f"Another {format_size(main.unused_bytes)} was reserved and unused.")
    if others:
        sentences.append(
            " ".join(f"On {o.device} it was {format_size(o.peak_bytes)}." for o in others)
        )
    return [*sentences, *usage.notes, *(f"Some allocations were missed. {g}" for g in usage.gaps)]


def live_title(usage: Usage) -> str:
    return "Live when it ran out" if usage.failure else "Live at the peak"


def where(line: Line) -> str:
    return f"{_short(line.filename)}:{line.lineno}" if line.lineno else line.filename


def findings(usage: Usage) -> list[Finding]:
    return [dataclasses.replace(finding, path=_short(finding.path)) for finding in usage.findings]


def _short(path: str) -> str:
    """The last two parts of a path: the file and its folder."""
    return os.sep.join(path.split(os.sep)[-2:])
