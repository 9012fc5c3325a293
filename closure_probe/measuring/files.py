"""`explain`: the report on a pickle that exists already."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import BinaryIO

from closure_probe import paths
from closure_probe.advice.culprits import find_culprits
from closure_probe.capture.naming.entries import Capture
from closure_probe.capture.naming.nodes import freeze
from closure_probe.capture.pickles.reading import graph_of
from closure_probe.errors import FormatError
from closure_probe.report import Report
from closure_probe.report.files import FilePath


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
