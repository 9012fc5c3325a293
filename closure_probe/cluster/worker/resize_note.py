"""The note that tells a user why a tensor could not grow."""

from __future__ import annotations

import sys
from collections.abc import Callable

_NOTE = (
    "closure_probe shares large captured tensors between workers, and a shared tensor cannot grow. "
    "Pass copy_on_write=False to guard() or probe(), or clone the tensor first."
)


def make_annotator(*, copy_on_write: bool) -> Callable[[BaseException], None]:
    """A function that adds the note to an error, if sharing can be its cause."""

    def annotate(error: BaseException) -> None:
        if copy_on_write and "not resizable" in str(error):
            if sys.version_info >= (3, 11):
                error.add_note(_NOTE)
            else:
                error.args = (f"{error}\n{_NOTE}",)

    return annotate
