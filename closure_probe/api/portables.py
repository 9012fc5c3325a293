"""`portable`: a wrapper that brings repair and a budget to any pickler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeVar, cast

from closure_probe.guards.session import SESSION
from closure_probe.settings import DEFAULT_BUDGET, Settings
from closure_probe.sizes import Size, parse_size

T = TypeVar("T")


def portable(
    obj: T,
    *,
    budget: Size = DEFAULT_BUDGET,
    on_oversize: Literal["warn", "raise"] = "warn",
    repair: bool = True,
    leave: Iterable[str] = (),
) -> T:
    """Wrap `obj` so that any pickler can send it: that of a pool, a DataLoader, Dask or Spark.

    The wrapper acts as `obj` here, and loads as the object itself, with its state at the moment of
    pickling. What the other side cannot find by name, such as a lambda, goes by value. That side
    needs only cloudpickle.

    Args:
        budget: The size from which its first pickle warns or raises. Arrays count, though they are
            left to the outer pickler.
        on_oversize: "warn" issues one `ClosureSizeWarning`, and "raise" a `ClosureTooLargeError`.
        repair: Rebuild what cannot travel, or leave it behind, as a guard does.
        leave: Patterns for paths to leave behind, such as "self.*_history".
    """
    from closure_probe.api.proxy import Portable  # only this feature needs wrapt

    if on_oversize not in ("warn", "raise"):
        raise ValueError(f"on_oversize must be 'warn' or 'raise' here, not {on_oversize!r}.")
    settings = Settings.parse(parse_size(budget), on_oversize, True, False, repair, leave, False)
    SESSION.knows_portable = True
    return cast(T, Portable(obj, settings))
