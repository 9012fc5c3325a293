"""Pickle an object with cloudpickle, in a form that goes inside the pickle of any other pickler.

Arrays, tensors and handles are the skeleton's gaps, and are handed to the outer pickler beside our
bytes. So it can still map them, share them or send them out of band.
"""

from __future__ import annotations

import pickle
from typing import Any

from closure_probe.capture.sizing.skeleton import Skeleton
from closure_probe.repair.plan import RepairPlan

_LOADING = (
    "(pickle := __import__('pickle')).loads(modules) or "
    "type('Loader', (pickle.Unpickler,), {'persistent_load': lambda _, twin: twin})"
    "(__import__('io').BytesIO(data), buffers=gaps).load()"
)


def nested(skeleton: Skeleton, modules: bytes) -> tuple[Any, ...]:
    """A reduction that loads as the root, and needs only cloudpickle to do so.

    `modules` is from `modules_of`.
    """
    names = {"modules": modules, "data": skeleton.to_bytes(), "gaps": skeleton.gaps}
    return eval, (_LOADING, names)


def modules_of(plan: RepairPlan) -> bytes:
    """A pickle whose loading makes the modules that we send along importable."""
    return pickle.dumps(plan.with_sources(None))
