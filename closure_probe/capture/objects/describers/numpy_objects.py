"""NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

from closure_probe.capture.objects.describers.description import Cells, Describer, Description
from closure_probe.capture.objects.members import attributes
from closure_probe.display import dimensions


def describe_array(array: Any) -> Description:
    numpy, shape = sys.modules["numpy"], array.shape
    members = {f".{name}": value for name, value in attributes(array).items()}
    cells = []
    if array.dtype == object and array.ndim:
        flat = numpy.asarray(array).ravel()
        cells.append(Cells(flat, lambda position: dimensions(numpy.unravel_index(position, shape))))
    return Description("array", f"{array.dtype.name} {dimensions(shape)}", members, cells=cells)


DESCRIBERS: dict[str, Describer] = {"numpy.ndarray": describe_array}
