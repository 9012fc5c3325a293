"""SciPy's sparse matrices and arrays."""

from __future__ import annotations

from typing import Any

from closure_probe.capture.objects.describers.description import Describer, Description
from closure_probe.display import counted, dimensions


def describe_sparse(matrix: Any) -> Description:
    layout = f"{matrix.format} {matrix.dtype.name} {dimensions(matrix.shape)}"
    return Description("sparse", f"{layout}, {counted(matrix.nnz, 'stored value')}")


DESCRIBERS: dict[str, Describer] = {
    "scipy.sparse.spmatrix": describe_sparse,
    "scipy.sparse.sparray": describe_sparse,
}
