"""Errors and warnings.

None derives from `TypeError` or `PicklingError`: Ray catches those and replaces their message.
"""

from __future__ import annotations

from typing import Any, Protocol

_MESSAGE_LINES = 40


class _Printable(Protocol):
    def to_text(self, max_lines: int) -> str: ...


class _CarriesReport(Exception):
    def __init__(self, headline: str, report: _Printable | None = None) -> None:
        super().__init__(headline)
        self.report = report

    def __str__(self) -> str:
        if self.report is None:
            return str(self.args[0])
        return f"{self.args[0]}\n\n{self.report.to_text(_MESSAGE_LINES - 2)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0],), vars(self)


class ClosureProbeError(_CarriesReport):
    """The base of this library's errors. `report` is set wherever something was measured."""


class ClosureTooLargeError(ClosureProbeError, ValueError):
    """A trainable is over its budget, or too large for the object store."""


class UnpicklableCaptureError(ClosureProbeError):
    """A trainable captures something that cannot be pickled."""


class FormatError(ClosureProbeError, ValueError):
    """A saved report, a baseline or a pickle cannot be read. The message names the cause."""


class ClosureSizeWarning(_CarriesReport, UserWarning):
    """Code went to Ray as it is, though it is over its budget or could not be measured."""


def describe_error(error: BaseException) -> str:
    """An error's type and text, even where its `__str__` raises."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__
