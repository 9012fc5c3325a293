"""Self-contained pages for a report, a trace and a plan.

The markup is in `templates/`, and this module gives it its values. Jinja escapes every value, so
users' text stays text. Scripts get users' text only as JSON.
"""

from __future__ import annotations

import base64
import dataclasses
import functools
import hashlib
import html
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from closure_probe.display import printable
from closure_probe.report import text, trace_text
from closure_probe.report.changes import Comparison
from closure_probe.sizes import format_change, format_size
from closure_probe.tree import Finding, Measurement
from closure_probe.usage import ROLES, DeviceUse, Line, Usage

if TYPE_CHECKING:
    import jinja2

PLAN_REMEDIES = "For the largest config"

_MOST_REPAIRS, _MOST_LINES, _MOST_INNER_LINES = 200, 30, 5


def embedded(document: str) -> str:
    """Wrap a page in an iframe, which keeps it apart from a notebook and from other pages in it."""
    return (
        '<iframe title="closure_probe" sandbox="allow-scripts" allow="clipboard-write" '
        f'style="width:100%;height:720px;border:0" srcdoc="{html.escape(document)}"></iframe>'
    )


# Reports


def report_page(report: Measurement, comparison: Comparison | None = None) -> str:
    title, lead = text.headline(report)
    repairs = [*_repairs(report.rebuilt, "rebuilt"), *_repairs(report.left_behind, "left behind")]
    return _render(
        "report.html",
        scripts=["explorer.js"],
        title=text.diff_headline(comparison) if comparison else title,
        lead=lead,
        text=text,
        report=report,
        comparison=comparison,
        repairs=repairs,
        notes=_notes(report),
        data=_explorer_data(report, comparison),
    )


class _RepairRow(NamedTuple):
    outcome: str
    path: str | None
    """None in the row that stands for `more` paths."""
    more: int = 0


def _repairs(paths: Sequence[str], outcome: str) -> Iterator[_RepairRow]:
    for path in paths[:_MOST_REPAIRS]:
        yield _RepairRow(outcome, path)
    if len(paths) > _MOST_REPAIRS:
        yield _RepairRow(outcome, None, len(paths) - _MOST_REPAIRS)


def _notes(report: Measurement) -> list[str]:
    stored = text.stored_headline(report) if report.stored_bytes else None
    unshared = report.wording.unshared if report.wording and report.wording.maps else None
    ours = text.outlook(report), unshared, stored, text.share_offer(report)
    return [*filter(None, ours), *report.notes]


def _explorer_data(report: Measurement, comparison: Comparison | None) -> dict[str, Any]:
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


# Traces


def trace_page(usage: Usage, sentences: Sequence[str] = ()) -> str:
    """The page for a trace. A prediction gives `sentences`, to replace the title and lead."""
    title, *lead = sentences or (*trace_text.headline(usage), trace_text.UNSEEN)
    return _render(
        "trace.html",
        title=title,
        lead=" ".join(lead),
        text=trace_text,
        usage=usage,
        findings=trace_text.findings(usage),
        lines_of=_lines_of,
        Chart=_Chart,
    )


def _lines_of(use: DeviceUse) -> list[tuple[Line, bool]]:
    """The lines to list, each with whether it is inside the line above it."""
    return [
        (line, line is not outer)
        for outer in use.lines[:_MOST_LINES]
        for line in (outer, *outer.inner[:_MOST_INNER_LINES])
    ]


class _Chart:
    """The geometry of a device's timeline, in the units of its SVG."""

    width, top, bottom = 1100, 24, 200

    def __init__(self, use: DeviceUse) -> None:
        self._use, self._start = use, use.timeline[0][0]
        self.seconds = use.timeline[-1][0] - self._start
        self.roles = [role for role in ROLES if role in use.timeline_by_role]
        self.peak_x = self._x(max(use.timeline, key=lambda point: point[1])[0])
        self.label_x = min(max(self.peak_x, 60), self.width - 60)

    def areas(self) -> list[tuple[str, str]]:
        """Each area's style and outline. A role is drawn behind the roles that it stands on."""
        areas, stacked = [], [0] * len(self._use.timeline)
        for role in self.roles:
            levels = self._use.timeline_by_role[role]
            stacked = [sum(pair) for pair in zip(stacked, levels, strict=True)]
            areas.append((role, self._outline(stacked)))
        total = [level for _, level in self._use.timeline]
        return [*reversed(areas), ("level", self._outline(total))]

    def _outline(self, levels: Sequence[int]) -> str:
        points = zip(self._use.timeline, levels, strict=True)
        steps = "".join(f"H{self._x(seconds)}V{self._y(level)}" for (seconds, _), level in points)
        return f"M{self._x(self._start)} {self.bottom}{steps}V{self.bottom}Z"

    def _x(self, seconds: float) -> float:
        return round(6 + (seconds - self._start) / (self.seconds or 1) * (self.width - 12), 1)

    def _y(self, level: int) -> float:
        share = min(max(level, 0) / self._use.peak_bytes, 1)
        return round(self.bottom - share * (self.bottom - self.top), 1)


# Plans


@dataclasses.dataclass(frozen=True)
class Grid:
    """The memory that a search needs, over up to two of its keys."""

    names: Sequence[str]
    needs: Mapping[tuple[str, ...], int]
    """By the keys' values, as text."""
    card_bytes: int | None

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(values[:1] for values in self.needs))

    @property
    def columns(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(values[1:] for values in self.needs))

    def fits(self, need: int) -> bool:
        return self.card_bytes is None or need <= self.card_bytes

    def shade(self, need: int) -> int:
        """The strength of a cell's colour, in percent."""
        return round(8 + 42 * need / max(*self.needs.values(), 1))


def plan_page(sentences: Sequence[str], grid: Grid, findings: Sequence[Finding]) -> str:
    title, *others = sentences
    return _render(
        "plan.html",
        title=title,
        lead="",
        sentences=others,
        grid=grid,
        findings=findings,
        remedies=PLAN_REMEDIES,
    )


# Rendering


def _render(template: str, scripts: Sequence[str] = (), **values: Any) -> str:
    from markupsafe import Markup

    script = "\n".join(map(_asset, ["copy.js", *scripts]))
    values["script_digest"] = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    values["script"], values["style"] = Markup(script), Markup(_asset("page.css"))
    document = _environment().get_template(template).render(values)
    # In ASCII, the page reads the same in whatever encoding it is written.
    return document.encode("ascii", "xmlcharrefreplace").decode()


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2  # most programs never make a page

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(size=format_size, change=format_change)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def _shown(value: object) -> object:
    """Spell out the characters of a text that have no glyph. Markup is left as it is."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value


def _asset(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="ascii")
