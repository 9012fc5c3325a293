"""`measure` and `explain`: a live object or a pickle file goes in, and a `Report` comes out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, get_args

from closure_probe import paths, routes
from closure_probe.advice.culprits import find_culprits
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.nodes import freeze
from closure_probe.capture.pickles.reading import graph_of
from closure_probe.capture.sizing.counter import count
from closure_probe.capture.sizing.reducer import StandardReducer
from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.display import printable, shorten
from closure_probe.errors import FormatError, describe_error
from closure_probe.guards.examination import examine
from closure_probe.report import Report
from closure_probe.report.files import FilePath


def measure(
    obj: object,
    param_space: Mapping[str, Any] | None = None,
    *,
    memory: bool = False,
    pickler: routes.Pickler = "ray",
) -> Report:
    """Say, byte for byte, what Ray would pickle along with `obj`. This starts no Ray.

    Args:
        obj: A trainable, a remote function or class, a deployment, or any other object.
        param_space: Tune's search space, to check it for heavy values.
        memory: Also fill in each node's `memory_bytes`, which takes longer.
        pickler: Which to follow in place of Ray's cloudpickle. "pickle" is the standard one, and
            "multiprocessing" is what spawned processes and DataLoader workers use.

    Raises:
        UnpicklableCaptureError: Only for nesting deeper than pickle can follow. Any other
            unpicklable object is a finding, and the rest is still measured.
    """
    if param_space is not None and not isinstance(param_space, Mapping):
        raise TypeError(f"param_space must be a dict or None, not {type(param_space).__name__}.")
    if pickler not in get_args(routes.Pickler):
        raise ValueError(f"pickler must be 'ray', 'pickle' or 'multiprocessing', not {pickler!r}.")
    obj, route = routes.as_it_would_go(obj, pickler)
    if param_space and pickler == "ray":
        route = routes.TRAINABLE
    record = Reductions()
    report = examine(obj, route, None, param_space, memory=memory, record=record).report
    is_for_any_pickler = pickler == "ray" and not route.is_rays
    if is_for_any_pickler and not report.paths_with("unpicklable"):
        return dataclasses.replace(report, notes=(*report.notes, *_if_pickle_fails(obj, record)))
    return report


def _if_pickle_fails(obj: object, record: Reductions) -> Iterator[str]:
    try:
        with record.applied():
            count(obj, StandardReducer())
    except Exception as error:
        yield (
            "This is cloudpickle's pickle. The standard one, which process pools use, fails: "
            f"{shorten(printable(describe_error(error)), 160)}. Pass pickler='pickle' for the path."
        )


def explain(path: FilePath) -> Report:
    """Break down a pickle, a `torch.save` archive or a joblib dump, compressed or not.

    Nothing in it is imported or run. The sizes of a compressed file are those once unpacked.

    Raises:
        FormatError: The file is truncated, damaged or none of these, or unpacks to over 4 GiB.
    """
    with open_pickle(path) as file:
        return explain_file(file)


def open_pickle(path: FilePath) -> BinaryIO:
    if Path(path).exists() and not Path(path).is_file():
        raise FormatError(f"{path} is not a regular file.")
    return Path(path).open("rb")


def explain_file(file: BinaryIO) -> Report:
    with contextlib.closing(Capture(graph_of(file), paths.variable("obj"))) as capture:
        root, entries = freeze(capture)
        culprits = find_culprits([root], entries, is_live=False)
    return Report(Path(file.name).name, root, culprits, subject="file")
