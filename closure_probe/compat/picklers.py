"""The pickler that Ray would use."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache
def pickler_class() -> Any:
    """Ray's copy of cloudpickle, which has reducers of its own, or without Ray the original."""
    try:
        from ray.cloudpickle import Pickler
    except ImportError:
        from cloudpickle import Pickler
    return Pickler
