"""A memory trace as one page, with a timeline that marks the peak."""

from __future__ import annotations

from closure_probe.report import html, trace_text
from closure_probe.sizes import format_size
from closure_probe.usage import DeviceUse, Usage

_WIDTH, _TOP, _BOTTOM = 1100, 24, 200
_MOST_ROWS = 30


def page(usage: Usage) -> str:
    title, *lead = trace_text.headline(usage)
    sections = [_device(use, usage) for use in usage.devices]
    sections.insert(1, html.findings_section(trace_text.findings(usage), linked=False))
    return html.page(title, " ".join([*lead, trace_text.UNSEEN]), "".join(sections))


def _device(use: DeviceUse, usage: Usage) -> str:
    lines = [
        [
            _code(trace_text.where(line)),
            format_size(line.bytes),
            format_size(line.backward_bytes) if line.backward_bytes else "",
            _code(line.source),
        ]
        for line in use.lines[:_MOST_ROWS]
    ]
    modules = [
        [_code(module.name), format_size(module.bytes)] for module in use.modules[:_MOST_ROWS]
    ]
    return (
        _timeline(use)
        + html.table(trace_text.moment(usage), ["Line", "Size", "From backward", ""], lines)
        + html.table("By module", ["Module", "Size"], modules)
    )


def _code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _timeline(use: DeviceUse) -> str:
    if not use.peak_bytes:
        return ""
    start, end = use.timeline[0][0], use.timeline[-1][0]

    def x(seconds: float) -> float:
        return round(6 + (seconds - start) / (end - start or 1) * (_WIDTH - 12), 1)

    def y(level: int) -> float:
        return round(_BOTTOM - max(level, 0) / use.peak_bytes * (_BOTTOM - _TOP), 1)

    outline = "".join(f"H{x(seconds)}V{y(level)}" for seconds, level in use.timeline)
    peak = x(max(use.timeline, key=lambda point: point[1])[0])
    label = f"peak: {format_size(use.peak_bytes)}"
    return f"""<section><h2>Memory on {html.escape(use.device)}</h2>
<svg class="timeline" viewBox="0 0 {_WIDTH} {_BOTTOM + 20}" role="img" aria-label="{label}">
<path d="M{x(start)} {_BOTTOM}{outline}V{_BOTTOM}Z"/>
<circle class="peak" cx="{peak}" cy="{_TOP}" r="4"/>
<text class="peak" x="{min(max(peak, 60), _WIDTH - 60)}" y="14" text-anchor="middle">{label}</text>
<text x="6" y="{_BOTTOM + 16}">0 s</text>
<text x="{_WIDTH - 6}" y="{_BOTTOM + 16}" text-anchor="end">{end - start:.3g} s</text>
</svg></section>"""
