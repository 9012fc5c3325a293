"""The note that tells a user why a tensor could not grow."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from closure_probe.compat import ray_tune

Annotate = Callable[[BaseException], None]

_NOTE = (
    "closure_probe shares tensors between workers, and a shared tensor cannot grow. Clone the "
    "tensor first, or pass copy_on_write=False to guard() or probe(), in place of any share=True."
)


def make_annotator(*, copy_on_write: bool) -> Annotate:
    """A function that adds the note to an error, if sharing can be its cause."""

    def annotate(error: BaseException) -> None:
        if copy_on_write and "not resizable" in str(error):
            if sys.version_info >= (3, 11):
                error.add_note(_NOTE)
            else:
                error.args = (f"{error}\n{_NOTE}",)

    return annotate


def annotated_class(real: Any) -> type:
    """A subclass of a trainable class, whose errors get the note."""
    annotate = make_annotator(copy_on_write=True)

    def annotated(method: str) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return getattr(real, method)(self, *args, **kwargs)
            except RuntimeError as error:
                annotate(error)
                raise

        return call

    members: dict[str, Any] = {name: annotated(name) for name in ray_tune.working_methods(real)}
    members["__module__"] = real.__module__
    return type(real)(real.__name__, (real,), members)  # type: ignore[no-any-return]
