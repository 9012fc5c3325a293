"""NumPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from closure_probe.capture.describers.description import Describer, Description, dimensions
from closure_probe.capture.members import attributes

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


def notable_cells(cells: Any) -> Iterator[tuple[int, Any]]:
    """The cells of a flat object array that hold more than a number or text."""
    if cells.dtype == object and not _SCALARS.issuperset(map(type, cells)):
        yield from ((n, cell) for n, cell in enumerate(cells) if type(cell) not in _SCALARS)


def describe_array(array: Any) -> Description:
    numpy = sys.modules["numpy"]
    members = {f".{name}": value for name, value in attributes(array).items()}
    if array.dtype == object and array.ndim:
        for position, cell in notable_cells(numpy.asarray(array).ravel()):
            members[dimensions(numpy.unravel_index(position, array.shape))] = cell
    return Description("array", f"{array.dtype.name} {dimensions(array.shape)}", members)


DESCRIBERS: dict[str, Describer] = {"numpy.ndarray": describe_array}
