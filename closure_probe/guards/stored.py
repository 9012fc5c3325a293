"""Measure the data that Ray stores by itself: `with_parameters`' values, and captured references.

A value that is still in this process is measured as any other object is. Of one that is only in the
store, the bytes are read. Unpickling them would copy the data, and run the user's code.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from closure_probe import paths
from closure_probe.advice.culprits import MOST_CULPRITS, find_culprits
from closure_probe.advice.stored_data import saved_storages
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.nodes import freeze
from closure_probe.capture.objects.wrappers import stored_parameters
from closure_probe.capture.pickles import reading
from closure_probe.compat import ray_store
from closure_probe.report import Report
from closure_probe.tree import FOLDED, STORED, Finding, Node

_SMALLEST_READ = 100_000
_MOST_READ = 8
_ONLY_FOR_CODE = ("unread", "whole-object", "module-global", "already-passed")


class StoredObject(NamedTuple):
    """What is known of one stored object. It has further nodes if it holds references itself."""

    nodes: tuple[Node, ...]
    culprits: tuple[Node, ...] = ()
    findings: tuple[Finding, ...] = ()
    share_saves_bytes: int = 0

    @classmethod
    def of(cls, report: Report) -> StoredObject:
        """From the report on a `carrier` of the value."""
        return cls(
            report.root.children + (report.stored.children if report.stored else ()),
            tuple(node for node in report.culprits if node is not report.root)
            + report.stored_culprits,
            tuple(finding for finding in report.findings if finding.code not in _ONLY_FOR_CODE),
            report.share_saves_bytes,
        )


Measure = Callable[[dict[str, object]], Report]
"""From live values, by path, to the report on their `carrier`."""

MEASURED: dict[bytes, StoredObject] = {}
"""The parameters that were measured on their way to the store, by the id of their reference.

Tune never frees a parameter, and so no entry goes out of date.
"""

UNSTORED: dict[bytes, object] = {}
"""The values that a dry run has only pretended to store, by the id of their reference."""


def with_stored(report: Report, code: Capture, measure: Measure) -> Report:
    """`report`, with the stored data that `code` brings."""
    if not (parts := list(_parts(code, measure))):
        return report
    nodes = sorted((node for part in parts for node in part.nodes), key=lambda node: -node.bytes)
    total, shared = sum(n.bytes for n in nodes), sum(n.shared_bytes for n in nodes)
    root = Node("(stored)", "...", STORED, total, 0, total, "what Ray stores apart")
    culprits = (node for part in parts for node in part.culprits or part.nodes)
    heavy = sorted((n for n in culprits if n.bytes >= max(total / 100, 1)), key=lambda n: -n.bytes)
    return dataclasses.replace(
        report,
        stored=dataclasses.replace(root, children=tuple(nodes), shared_bytes=shared),
        stored_culprits=tuple(heavy[:MOST_CULPRITS]),
        findings=report.findings + tuple(finding for part in parts for finding in part.findings),
        share_saves_bytes=report.share_saves_bytes + sum(p.share_saves_bytes for p in parts),
    )


def _parts(code: Capture, measure: Measure) -> Iterator[StoredObject]:
    parameters, named = stored_parameters(code.root.value), dict[Any, str]()
    for name, value in parameters.items():
        if ray_store.is_ref(value):
            named.setdefault(value, name)
        else:
            yield StoredObject.of(measure({name: value}))
    for entry in code.entries:
        if ray_store.is_ref(entry.value):
            named.setdefault(entry.value, f"ray.get({entry.path})")
    if not (refs := list({*named, *code.graph.refs})):
        return

    sizes = ray_store.sizes_of(refs)
    for rank, ref in enumerate(sorted(named, key=lambda ref: -sizes.get(ref, 0))):
        path, size = named[ref], sizes.get(ref, 0)
        if ref.binary() in UNSTORED:
            part = StoredObject.of(measure({path: UNSTORED[ref.binary()]}))
        elif ref.binary() in MEASURED and path in parameters:
            part = MEASURED[ref.binary()]
        else:
            is_worth_reading = rank < _MOST_READ and size >= _SMALLEST_READ
            part = _read(ref, path, size) if is_worth_reading else _unopened(path, size)
        # `share` does not reach what the user has put.
        yield part if path in parameters else part._replace(share_saves_bytes=0)
    if rest := sum(size for ref, size in sizes.items() if ref not in named):
        yield StoredObject(
            (Node("ray.get(...)", "...", FOLDED, rest, rest, rest, "other references"),)
        )


def _read(ref: Any, path: str, size: int) -> StoredObject:
    if (data := ray_store.local_bytes(ref)) is None:
        return _unopened(path, size)
    try:
        stream, buffers = ray_store.pickled_parts(data)
    except ValueError:  # Ray stores `bytes` as they are
        return _unopened(path, size)
    in_tensors = sum(len(s) for s in saved_storages(stream) if b"cuda:" not in bytes(s[:512]))
    if (graph := reading.graph_of_stored(data, size)) is None:
        return _unopened(path, size, sum(map(len, buffers)))._replace(share_saves_bytes=in_tensors)
    with contextlib.closing(Capture(graph, paths.variable(path))) as capture:
        root, entries = freeze(capture, sharing=reading.shared_by_ray)
        return StoredObject((root,), find_culprits([root], entries, is_live=False), (), in_tensors)


def _unopened(path: str, size: int, shared: int = 0) -> StoredObject:
    summary = "not broken down" if size else "its size is not known here"
    return StoredObject(
        (Node(path, "ObjectRef", "object", size, size, size, summary, shared_bytes=shared),)
    )
