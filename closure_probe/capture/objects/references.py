"""One reference from an object to another, with the path that leads along it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

from closure_probe.capture.objects.authors import is_users_module
from closure_probe.paths import Path


class Binding(NamedTuple):
    """Where a variable is stored. Two functions that read one global have equal bindings."""

    kind: Literal["cell", "global", "argument", "attribute", "class"]
    """A "class" binding is no variable, but the link from an instance or subclass to its class."""
    owner: int
    """The `id` of the cell, the module's globals, the function, the `partial` or the class."""
    name: str | None = None


class Member(NamedTuple):
    """Something that an object holds."""

    path: Path
    """Relative to the holder, except that a variable's path has a root of its own."""
    value: Any
    binding: Binding | None = None
    function: Any = None
    """The function that it is a variable of, if any."""

    @property
    def is_foreign(self) -> bool:
        """Whether it is a variable of a library's function."""
        function = self.function
        return function is not None and not is_users_module(function.__globals__.get("__name__"))

    def reference_in(self, holder: object) -> Hashable:
        """A key for this reference that is the same by whichever path `holder` was reached."""
        return self.binding or (id(holder), self.path)
