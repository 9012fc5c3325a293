"""A memory trace as one page, with a timeline that marks the peak."""

from __future__ import annotations

from collections.abc import Sequence

from closure_probe.report import html, trace_text
from closure_probe.sizes import format_size
from closure_probe.usage import ROLES, DeviceUse, Line, Usage

_WIDTH, _TOP, _BOTTOM = 1100, 24, 200
_MOST_ROWS, _MOST_INNER_ROWS, _MOST_TENSORS = 30, 5, 15
_TENSOR_COLUMNS = ["Tensors", "Size", "Role", "Operator", "Where", "Held by"]


def page(usage: Usage, sentences: Sequence[str] = ()) -> str:
    """The page for a trace. A prediction gives `sentences`, to replace the title and lead."""
    title, *lead = sentences or (*trace_text.headline(usage), trace_text.UNSEEN)
    sections = [_device(use, usage) for use in usage.devices]
    findings = trace_text.findings(usage)
    faults, choices = ([f for f in findings if f.is_choice == is_it] for is_it in (False, True))
    sections[1:1] = (
        html.findings_section(faults, linked=False),
        html.findings_section(choices, linked=False, title=trace_text.CHOICES),
    )
    return html.page(title, " ".join(lead), "".join(sections))


def _device(use: DeviceUse, usage: Usage) -> str:
    lines = [
        _line_row(each, "" if each is line else "&emsp;in ")
        for line in use.lines[:_MOST_ROWS]
        for each in (line, *line.inner[:_MOST_INNER_ROWS])
    ]
    tensors = [
        [
            *(_unbroken(_code(trace_text.form(each))), format_size(each.bytes), each.role),
            *(_code(each.operator), _code(each.module or trace_text.where(each.line))),
            html.escape(trace_text.holder(each)),
        ]
        for each in use.tensors[:_MOST_TENSORS]
    ]
    modules = [
        [_code(module.name), format_size(module.bytes)]
        for module in trace_text.rolled_modules(use)[:_MOST_TENSORS]
    ]
    roles = [[_swatch(role), format_size(size)] for role, size in use.parts.items()]
    return (
        _timeline(use)
        + html.table("By role", ["Role", "Size"], roles)
        + html.table(trace_text.live_title(usage), ["Line", "Size", "From backward", ""], lines)
        + html.table("The largest tensors", _TENSOR_COLUMNS, tensors)
        + html.table("By module", ["Module", "Size"], modules)
    )


def _line_row(line: Line, indent: str) -> list[str]:
    backward = format_size(line.backward_bytes) if line.backward_bytes else ""
    where = indent + _code(trace_text.where(line))
    return [_unbroken(where), format_size(line.bytes), _unbroken(backward), _code(line.source)]


def _unbroken(cell: str) -> str:
    return f'<span class="unbroken">{cell}</span>'


def _swatch(role: str) -> str:
    return f'<span class="swatch {role}"></span>{role}'


def _code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _timeline(use: DeviceUse) -> str:
    if not (use.peak_bytes and use.timeline):
        return ""
    start, end = use.timeline[0][0], use.timeline[-1][0]

    def x(seconds: float) -> float:
        return round(6 + (seconds - start) / (end - start or 1) * (_WIDTH - 12), 1)

    def y(level: int) -> float:
        return round(_BOTTOM - min(max(level, 0) / use.peak_bytes, 1) * (_BOTTOM - _TOP), 1)

    def area(levels: Sequence[int], style: str) -> str:
        points = zip(use.timeline, levels, strict=True)
        outline = "".join(f"H{x(seconds)}V{y(level)}" for (seconds, _), level in points)
        return f'<path class="{style}" d="M{x(start)} {_BOTTOM}{outline}V{_BOTTOM}Z"/>'

    # Each role is drawn from the bottom, behind those that it stands on.
    areas, stacked = [], [0] * len(use.timeline)
    roles = [role for role in ROLES if role in use.timeline_by_role]
    for role in roles:
        stacked = [sum(pair) for pair in zip(stacked, use.timeline_by_role[role], strict=True)]
        areas.append(area(stacked, role))
    areas = [*reversed(areas), area([level for _, level in use.timeline], "level")]
    peak = x(max(use.timeline, key=lambda point: point[1])[0])
    label = f"peak: {format_size(use.peak_bytes)}"
    return f"""<section><h2>Memory on {html.escape(use.device)}</h2>
<svg class="timeline" viewBox="0 0 {_WIDTH} {_BOTTOM + 20}" role="img" aria-label="{label}">
{"".join(areas)}
<circle class="peak" cx="{peak}" cy="{_TOP}" r="4"/>
<text class="peak" x="{min(max(peak, 60), _WIDTH - 60)}" y="14" text-anchor="middle">{label}</text>
<text x="6" y="{_BOTTOM + 16}">0 s</text>
<text x="{_WIDTH - 6}" y="{_BOTTOM + 16}" text-anchor="end">{end - start:.3g} s</text>
</svg><p>{"&emsp;".join(map(_swatch, roles))}</p></section>"""
