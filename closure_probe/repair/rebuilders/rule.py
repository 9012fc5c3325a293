"""What `repair` does with the instances of one class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from closure_probe.capture.sizing.graph import Graph


class Rule(NamedTuple):
    """A rule either carries all of an object's state, or names the difference, or refuses."""

    reducer: Callable[..., Any] | None = None
    """What pickles it, here and again in a worker. Without one, pickle does.

    A class stands for a reducer with a memory, of which each submission gets its own instance.
    """
    applies: Callable[[Any], object] = lambda obj: True
    """Whether the rule is for this instance."""
    obstacle: Callable[[Any], str | None] = lambda obj: None
    """Why it has to be left behind, in words that follow "because". None if it does not."""
    difference: Callable[[Any, Graph], str | None] = lambda obj, graph: None
    """How the worker's object differs by design, in words that follow its path. None if not."""
    first: Callable[[Any], tuple[Any, ...]] | None = None
    """What pickles it here, if there is no `reducer`, or one only for the worker's object."""
    is_always_needed: bool = False
    """Whether the rule holds even if Ray can pickle the object, as when loading it would fail."""
    otherwise: Rule | None = None
    """The rule for an instance that this one is not for."""

    def for_instance(self, obj: object) -> Rule | None:
        if self.applies(obj):
            return self
        return self.otherwise.for_instance(obj) if self.otherwise else None
