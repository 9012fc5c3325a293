"""A search's plan as one page, with a map of the need over two keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from closure_probe.report import html
from closure_probe.sizes import format_size
from closure_probe.tree import Finding

REMEDIES = "For the largest config"


class Grid(NamedTuple):
    names: Sequence[str]
    """Those of up to two keys."""
    needs: Mapping[tuple[str, ...], int]
    """By the keys' values, as text."""
    card_bytes: int | None


def page(sentences: Sequence[str], grid: Grid, findings: Sequence[Finding]) -> str:
    title, *others = sentences
    said = "".join(f"<p>{html.escape(each.strip())}</p>" for each in others)
    remedies = html.findings_section(findings, linked=False, title=REMEDIES)
    return html.page(title, "", f"<section>{said}</section>{_map(grid)}{remedies}")


def _map(grid: Grid) -> str:
    if not grid.names:
        return ""
    rows = dict.fromkeys(values[:1] for values in grid.needs)
    columns = dict.fromkeys(values[1:] for values in grid.needs)
    head = "".join(
        f"<th>{html.escape(' '.join([*grid.names[1:], *each]))}</th>" for each in columns
    )
    body = "".join(
        f"<tr><th>{html.escape(f'{grid.names[0]} {row[0]}')}</th>"
        f"{''.join(_cell(grid.needs[row + column], grid) for column in columns)}</tr>"
        for row in rows
    )
    legend = " What is struck out does not fit." * (grid.card_bytes is not None)
    return (
        f'<section><h2>The need</h2><table class="map"><tr><th></th>{head}</tr>{body}</table>'
        f'<p class="hint">Any other key is at its largest.{legend}</p></section>'
    )


def _cell(need: int, grid: Grid) -> str:
    is_over = grid.card_bytes is not None and need > grid.card_bytes
    depth = round(8 + 42 * need / max(*grid.needs.values(), 1))
    colour = f"color-mix(in srgb, var(--{'grew' if is_over else 'accent'}) {depth}%, transparent)"
    text = f"<del>{format_size(need)}</del>" if is_over else format_size(need)
    return f'<td style="background:{colour}">{text}</td>'
