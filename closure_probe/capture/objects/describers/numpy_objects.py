"""NumPy arrays."""

from __future__ import annotations

import sys
from typing import Any

from closure_probe import paths
from closure_probe.capture.objects.describers.description import Cells, Describer, Description
from closure_probe.display import dimensions
from closure_probe.paths import Path


def describe_array(array: Any) -> Description:
    numpy, shape = sys.modules["numpy"], array.shape

    def cell_path(position: int) -> Path:
        index = numpy.unravel_index(position, shape)
        return paths.item(position) if len(shape) == 1 else paths.expression(dimensions(index))

    has_cells = array.dtype == object and array.ndim
    cells = [Cells(numpy.asarray(array).ravel(), cell_path)] if has_cells else []
    return Description("array", f"{array.dtype.name} {dimensions(shape)}", cells=cells)


DESCRIBERS: dict[str, Describer] = {"numpy.ndarray": describe_array}
