"""Recorded sizes, in a small sorted file that a project commits. See `docs/formats.md`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from closure_probe.errors import FormatError
from closure_probe.report import Report, files
from closure_probe.sizes import parse_size
from closure_probe.tree import Node

KIND, VERSION = "baseline", 1

Outline = int | dict[str, Any]
"""A node's bytes, or its bytes under `_TOTAL` and the outline of each large child."""

Baselines = dict[str, dict[str, Outline]]
"""By test, then by trainable."""

_TOTAL = "(total)"
_DEEPEST = 3
_MOST_PARTS = 12
_SMALLEST_PART = 1024
_PATH_SLACK = 2048  # a pickled function holds its file's path, which differs between checkouts


def outline(node: Node, depth: int = _DEEPEST) -> Outline:
    """What a baseline records of `node`: its bytes, and the outlines of its large children.

    A node with many large children, such as a list of batches, is recorded as its bytes alone.
    """
    large = [c for c in node.children if c.bytes >= max(node.bytes // 100, _SMALLEST_PART)]
    is_namespace = depth == _DEEPEST or node.path == "self"
    if not depth or (len(large) > _MOST_PARTS and not is_namespace) or not node.children:
        return node.bytes
    if not large and not is_namespace:
        return node.bytes
    return {_TOTAL: node.bytes, **{child.path: outline(child, depth - 1) for child in large}}


def as_report(name: str, recorded: Outline) -> Report:
    """A report made from a recorded outline, to diff a new report against."""
    return Report(name, _as_node(name, recorded))


def _as_node(path: str, recorded: Any) -> Node:
    parts = dict(recorded) if isinstance(recorded, dict) else {_TOTAL: recorded}
    size = parts.pop(_TOTAL, None)
    if type(size) is not int or not 0 <= size < 2**63:
        raise ValueError(f"{path!a} has no valid size")
    children = tuple(_as_node(*part) for part in parts.items())
    own = size - sum(child.bytes for child in children)
    if isinstance(recorded, dict):  # what was too small to record
        children += (Node(f"{path}[small]", "", "", 0, 0, 0),)
    return Node(path, "", "", size, own, size, children=children)


def parse_tolerance(text: str) -> Callable[[int], int]:
    """From a recorded size to the largest that passes, for text such as "5%" or "100kB"."""
    if percentage := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*%\s*", text):
        share = float(percentage[1]) / 100
        return lambda size: size + max(int(size * share), _PATH_SLACK)
    try:
        allowance = parse_size(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is neither a share such as '5%' nor a size such as '100kB'."
        ) from None
    return lambda size: size + allowance


def read(path: Path) -> Baselines:
    if not path.exists():
        return {}
    data = files.read_json(path)
    files.check_header(data, KIND, VERSION, str(path))
    tests = data.get("tests")
    try:
        if not isinstance(tests, dict) or not all(type(t) is dict for t in tests.values()):
            raise ValueError("'tests' must map each test to its trainables")
        for test, trainables in tests.items():
            for recorded in trainables.values():
                _as_node(test, recorded)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: {error}.") from None
    return tests


def write(path: Path, tests: Baselines) -> None:
    data = {**files.header(KIND, VERSION), "tests": tests}
    files.write_atomically(path, json.dumps(data, indent=2, sort_keys=True) + "\n")
