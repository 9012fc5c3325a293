"""Self-contained pages. Users' text enters them only escaped, or as JSON that scripts read."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from closure_probe.display import printable
from closure_probe.report import text
from closure_probe.report.changes import Comparison
from closure_probe.sizes import format_change, format_size
from closure_probe.tree import Finding, Measurement, Node

_MOST_FINDINGS = _MOST_REPAIRS = 200


def escape(value: str) -> str:
    return html.escape(printable(value))


def page(title: str, lead: str, body: str, scripts: Sequence[str] = ()) -> str:
    """A whole page, whose policy lets only its own scripts run.

    `body` is HTML, and `scripts` are the names of assets.
    """
    code = "\n".join(map(_asset, ["copy.js", *scripts]))
    digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    document = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<style>{_asset("page.css")}</style>
</head>
<body>
<header><h1>{escape(title)}</h1><p>{escape(lead)}</p></header>
<main>{body}</main>
<script type="module">{code}</script>
</body>
</html>
"""
    # In ASCII, the page reads the same in whatever encoding it is written.
    return document.encode("ascii", "xmlcharrefreplace").decode()


def embedded(document: str) -> str:
    """Wrap a page in an iframe, which keeps it apart from a notebook and from other pages in it."""
    return (
        '<iframe title="closure_probe" sandbox="allow-scripts" allow="clipboard-write" '
        f'style="width:100%;height:720px;border:0" srcdoc="{html.escape(document)}"></iframe>'
    )


def findings_section(
    findings: Sequence[Finding], *, linked: bool, title: str = "What to do"
) -> str:
    if not findings:
        return ""
    items = []
    for finding in findings[:_MOST_FINDINGS]:
        where = _link(finding.path) if linked else f"<code>{escape(finding.path)}</code>"
        saves = f"saves {format_size(finding.saves_bytes)}" if finding.saves_bytes else ""
        items.append(
            f'<li><h3><span class="tag">{escape(finding.code)}</span> {where} '
            f"<small>{saves}</small></h3><p>{escape(finding.message)}</p>"
            f'<p class="fix"><span>{escape(finding.fix)}</span>'
            '<button class="copy">Copy</button></p></li>'
        )
    if len(findings) > _MOST_FINDINGS:
        items.append(f"<li>and {len(findings) - _MOST_FINDINGS:,} more</li>")
    return f'<section><h2>{title}</h2><ul class="findings">{"".join(items)}</ul></section>'


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A titled table, or "" if there are no rows. The cells are HTML, and are not escaped here."""
    if not rows:
        return ""
    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<section><h2>{title}</h2><table><tr>{head}</tr>{body}</table></section>"


def report_page(report: Measurement, comparison: Comparison | None = None) -> str:
    title, lead = text.headline(report)
    if comparison is None:
        summary = _nodes_table("Culprits", "Shared if offloaded", report.culprits)
        summary += _nodes_table("Stored by Ray", "Shared by workers", report.stored_culprits)
        repairs = _repair_rows(report.rebuilt, "rebuilt")
        repairs += _repair_rows(report.left_behind, "left behind")
        summary += table("In the worker", ["Path", "It is"], repairs)
        summary += table("Notes", ["Note"], [[escape(note)] for note in _notes(report)])
    else:
        title, summary = text.diff_headline(comparison), _changes_table(comparison)
    data = json.dumps(_data(report, comparison), separators=(",", ":")).replace("<", "\\u003c")
    body = (
        f"{summary}{_asset('explorer.html')}{findings_section(report.findings, linked=True)}"
        f'<script type="application/json" id="data">{data}</script>'
    )
    return page(title, lead, body, ["explorer.js"])


def _nodes_table(title: str, shared: str, nodes: Sequence[Node]) -> str:
    rows = [
        [
            _link(node.path),
            *map(format_size, (node.bytes, node.retained_bytes, node.shared_bytes)),
            escape(text.what(node)),
        ]
        for node in nodes
    ]
    return table(title, ["Path", "Size", "Saved if dropped", shared, "What it is"], rows)


def _notes(report: Measurement) -> list[str]:
    stored = text.stored_headline(report) if report.stored_bytes else ""
    unshared = report.wording.unshared if report.wording and report.wording.maps else ""
    return [
        *filter(None, (text.outlook(report), unshared, stored, text.share_offer(report))),
        *report.notes,
    ]


def _repair_rows(found: Sequence[str], outcome: str) -> list[list[str]]:
    rows = [[f"<code>{escape(path)}</code>", outcome] for path in found[:_MOST_REPAIRS]]
    more = len(found) - len(rows)
    return [*rows, [f"and {more:,} more", outcome]] if more else rows


def _changes_table(comparison: Comparison) -> str:
    rows = []
    for change in comparison.changes:
        gone = change.newer_bytes is None
        trend = "grew" if change.delta_bytes > 0 else "shrank"
        rows.append(
            [
                f"<del>{escape(change.path)}</del>" if gone else _link(change.path),
                f'<span class="{trend}">{format_change(change.delta_bytes)}</span>',
                text.before_and_after(change),
            ]
        )
    return table("Changes", ["Path", "Change", ""], rows)


def _link(path: str) -> str:
    return f'<button class="path">{escape(path)}</button>'


def _data(report: Measurement, comparison: Comparison | None) -> dict[str, Any]:
    rows = [
        [
            *(depth, printable(node.path), printable(text.what(node, None)), printable(node.kind)),
            *(node.bytes, node.retained_bytes, node.memory_bytes, [*map(printable, node.also_at)]),
        ]
        for root in filter(None, (report.root, report.param_space, report.stored))
        for depth, node in root.walk_with_depth()
    ]
    changes = comparison and [[printable(c.path), c.delta_bytes] for c in comparison.changes]
    return {"rows": rows, "changes": changes}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="ascii")
