"""Try again where another thread has changed a container under us."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_RETRIES = 5


def retried(work: Callable[[], T]) -> T:
    """The result of `work`, which is repeated while it fails with a change during iteration.

    That is possible wherever Python runs between making an iterator and draining it, as it does for
    an `OrderedDict`. `dumps` then fails too, but we make more passes, and would fail more often.
    """
    for _ in range(_RETRIES):
        try:
            return work()
        except RuntimeError as error:
            if "during iteration" not in str(error):
                raise
    return work()
