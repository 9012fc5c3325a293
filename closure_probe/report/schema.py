"""A measurement as plain JSON values, and back. `docs/formats.md` describes the result.

Nodes are listed flat, each with its depth, because a tree can be deeper than JSON readers follow.
"""

from __future__ import annotations

import dataclasses
from types import NoneType
from typing import Any

from closure_probe.errors import FormatError
from closure_probe.report import files
from closure_probe.tree import Finding, Measurement, Node, Wording

KIND, VERSION = "report", 1

_OPTIONAL_TEXTS = ("rebuilt", "left_behind", "notes")
_OPTIONAL_SIZES = ("remaining_bytes", "accepted_bytes")
_NODE_FIELDS: dict[str, tuple[type, ...]] = {
    "path": (str,),
    "type_name": (str,),
    "kind": (str,),
    "bytes": (int,),
    "own_bytes": (int,),
    "retained_bytes": (int,),
    "summary": (str,),
    "memory_bytes": (int, NoneType),
}
_FINDING_FIELDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("code", "path", "message", "fix"), (str,)),
    "saves_bytes": (int,),
}


def to_dict(report: Measurement) -> dict[str, Any]:
    return {
        **files.header(KIND, VERSION),
        "name": report.name,
        "total_bytes": report.total_bytes,
        "budget_bytes": report.budget_bytes,
        "limit_bytes": report.limit_bytes,
        "subject": report.subject,
        **({"wording": dataclasses.asdict(report.wording)} if report.wording else {}),
        **{name: [*getattr(report, name)] for name in _OPTIONAL_TEXTS if getattr(report, name)},
        **{name: size for name in _OPTIONAL_SIZES if (size := getattr(report, name)) is not None},
        **({"renamed": dict(report.renamed)} if report.renamed else {}),
        "culprits": [node.path for node in report.culprits],
        "findings": [dataclasses.asdict(finding) for finding in report.findings],
        "nodes": _rows(report.root),
        "param_space": _rows(report.param_space) if report.param_space else None,
        **(_stored_rows(report.stored, report) if report.stored else {}),
        **({"share_saves_bytes": report.share_saves_bytes} if report.share_saves_bytes else {}),
    }


def _stored_rows(stored: Node, report: Measurement) -> dict[str, Any]:
    return {
        "stored_bytes": stored.bytes,
        "stored_culprits": [node.path for node in report.stored_culprits],
        "stored": _rows(stored),
    }


def _rows(root: Node) -> list[dict[str, Any]]:
    return [
        {"depth": depth, **{f: getattr(node, f) for f in _NODE_FIELDS}, "also_at": [*node.also_at]}
        | ({"shared_bytes": node.shared_bytes} if node.shared_bytes else {})
        | ({"cycles_at": [*node.cycles_at]} if node.cycles_at else {})
        for depth, node in root.walk_with_depth()
    ]


def fields_from(data: Any, source: str) -> dict[str, Any]:
    """The fields of the `Measurement` that `data` describes. `source` names the data in errors."""
    files.check_header(data, KIND, VERSION, source)
    try:
        return _fields(data)
    except ValueError as error:
        raise FormatError(f"{source} is damaged: {error}.") from None


def _fields(data: dict[str, Any]) -> dict[str, Any]:
    root = _tree(_get(data, "nodes", list))
    space = _get(data, "param_space", list, NoneType)
    space = None if space is None else _tree(space)
    by_path = {node.path: node for top in (space, root) if top for node in top.walk()}
    culprits = _texts(data, "culprits")
    if _get(data, "total_bytes", int) != root.bytes or not by_path.keys() >= set(culprits):
        raise ValueError("its total or its culprits do not match its nodes")
    findings = (_checked(row, _FINDING_FIELDS) for row in _get(data, "findings", list))
    return {
        "name": _get(data, "name", str),
        "root": root,
        "culprits": tuple(by_path[path] for path in culprits),
        "findings": tuple(Finding(**values) for values in findings),
        "param_space": space,
        "limit_bytes": _get(data, "limit_bytes", int),
        "budget_bytes": _get(data, "budget_bytes", int, NoneType),
        "subject": _get(data, "subject", str),
        "wording": _wording(data["wording"]) if "wording" in data else None,
        **{name: _texts(data, name) for name in _OPTIONAL_TEXTS if name in data},
        **{name: _get(data, name, int) for name in _OPTIONAL_SIZES if name in data},
        "renamed": _renamed(_get(data, "renamed", dict)) if "renamed" in data else (),
        **(_stored_fields(data) if "stored" in data else {}),
        "share_saves_bytes": _get({"share_saves_bytes": 0, **data}, "share_saves_bytes", int),
    }


def _stored_fields(data: dict[str, Any]) -> dict[str, Any]:
    stored, culprits = _tree(_get(data, "stored", list)), _texts(data, "stored_culprits")
    by_path = {node.path: node for node in stored.walk()}
    if _get(data, "stored_bytes", int) != stored.bytes or not by_path.keys() >= set(culprits):
        raise ValueError("its stored total or culprits do not match its stored nodes")
    return {"stored": stored, "stored_culprits": tuple(by_path[path] for path in culprits)}


def _renamed(row: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((old, _get(row, old, str)) for old in row)


def _wording(row: Any) -> Wording:
    texts = _get(row, "context", str), _get(row, "remedy", str)
    row = {"maps": None, "unshared": "", **row}
    return Wording(*texts, _get(row, "maps", bool, NoneType), _get(row, "unshared", str))


def _tree(rows: list[Any]) -> Node:
    built: list[tuple[int, Node]] = []
    for row in reversed(rows):
        depth, children = _get(row, "depth", int), []
        while built and built[-1][0] == depth + 1:
            children.append(built.pop()[1])
        values = _checked(row, _NODE_FIELDS)
        values["shared_bytes"] = _get({"shared_bytes": 0, **row}, "shared_bytes", int)
        values["cycles_at"] = _texts({"cycles_at": [], **row}, "cycles_at")
        node = Node(**values, also_at=_texts(row, "also_at"), children=tuple(children))
        if node.bytes != node.own_bytes + sum(child.bytes for child in children):
            raise ValueError(f"the sizes at {node.path[:100]!a} do not add up")
        built.append((depth, node))
    if [depth for depth, _ in built] != [0]:
        raise ValueError("its nodes are not one tree")
    return built[0][1]


def _checked(row: Any, fields: dict[str, tuple[type, ...]]) -> dict[str, Any]:
    return {name: _get(row, name, *types) for name, types in fields.items()}


def _texts(row: Any, name: str) -> tuple[str, ...]:
    return tuple(_get({name: item}, name, str) for item in _get(row, name, list))


def _get(row: Any, name: str, *types: type) -> Any:
    if not isinstance(row, dict) or name not in row:
        raise ValueError(f"'{name}' is missing")
    value = row[name]
    if type(value) not in types or (type(value) is int and not 0 <= value < 2**63):
        raise ValueError(f"'{name}' has a value that it cannot have")
    return value
