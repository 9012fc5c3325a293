"""Where in the user's program something happened.

A `Place` is a line at a time. It lies in a `Scope`, which is a running frame, and that belongs to a
`Call` of a module or of the user's function. Scopes and calls point to the place that called them,
their `site`, so a place leads to its whole call stack without holding a frame.
"""

from __future__ import annotations

import ast
import enum
import functools
import itertools
import linecache
import math
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from closure_probe.capture.objects.members import columns_of
from closure_probe.compat import torch_calls
from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.paths import Path

_MOST_OUTPUTS = 8


class Kind(enum.Enum):
    """The kind of a function, which decides how a trace follows it."""

    USERS = enum.auto()
    LIBRARY = enum.auto()
    """A function of an installed package, in a file that imports torch."""
    MODULE = enum.auto()
    OPTIMIZER = enum.auto()
    SCALER = enum.auto()
    """A `GradScaler`'s step, which skips the optimizer's while the gradients overflow."""
    SWAP = enum.auto()
    """`torch.utils.swap_tensors`, which refuses a tensor that the profiler has seen."""
    REPLAY = enum.auto()
    """The replay of a CUDA graph, which uses memory without allocating any."""
    UNFOLLOWED = enum.auto()

    @property
    def is_followed(self) -> bool:
        return self is not Kind.UNFOLLOWED

    @property
    def has_lines(self) -> bool:
        return self in (Kind.USERS, Kind.LIBRARY)


@dataclass(slots=True, eq=False)
class Place:
    """One stretch of time that the thread spent on one of the user's lines."""

    filename: str
    lineno: int
    scope: Scope | None = None
    inner: tuple[str, int] | None = None
    """The line of a library that was running meanwhile."""
    time_ns: int = 0
    sequence: int = 0
    """The sequence number of the first autograd node that was made here, if any was."""
    visit: int = -1
    """Identifies one execution of one statement, which may span several places."""
    makes_graph: bool = False
    model_calls: int = 0
    """How many calls of whole models had begun by then."""

    @property
    def line(self) -> tuple[str, int]:
        return self.filename, self.lineno

    @property
    def call(self) -> Call | None:
        """The innermost call of a module or of the user's function."""
        return self.scope.call if self.scope else None

    @property
    def module(self) -> Path | None:
        return call.module if (call := self.call) else None

    @property
    def is_in_optimizer(self) -> bool:
        return self.scope is not None and self.scope.is_in_optimizer

    @property
    def model_call(self) -> Call | None:
        """The outermost module call that this place is in: the call of the whole model."""
        return call.root if (call := self.call) and call.module else None

    @property
    def round(self) -> object:
        """A key that tells a loop's passes apart: the model's call, or else the visit."""
        return self.model_call or self.visit

    def again(self) -> Place:
        """A new place on the same line, for when the thread comes back to it."""
        return Place(self.filename, self.lineno, self.scope, self.inner)


@dataclass(slots=True, eq=False)
class Scope:
    """A frame that is followed."""

    frame_id: int
    code: CodeType
    kind: Kind
    site: Place
    call: Call | None
    is_in_optimizer: bool
    """Whether the frame does an optimizer's own work. A closure that one calls does not."""
    has_looped: bool = False


class Call:
    """One call of a module or function."""

    __slots__ = (
        *("backward_ns", "callee", "end_ns", "is_module", "module"),
        *("is_training", "outermost", "outputs", "site"),
    )

    def __init__(self, site: Place, callee: int, module: Path | None) -> None:
        self.site, self.callee = site, callee
        self.is_module = module is not None
        self.module: Path | None = site.module if module is None else module
        self.outermost = site.model_call
        """The outermost module call around this one."""
        self.end_ns = math.inf
        self.is_training = True
        """For a whole model, whether it was not in `eval()`."""
        self.backward_ns: int | None = None
        self.outputs: tuple[int, ...] = ()

    @property
    def root(self) -> Call:
        """The outermost module call around this one, or else this one."""
        return self.outermost or self

    def returned(self, result: object) -> None:
        """Note the addresses of those results that have a graph."""
        with_graph = (t for t in tensors_in(result) if torch_calls.node_of(t) is not None)
        self.outputs = tuple(map(torch_calls.address_of, with_graph))


def tensors_in(*arguments: object) -> list[Any]:
    """The first few tensors in arguments or results, which may be in containers."""
    values: list[Any] = list(arguments)
    for value in values:
        if len(values) < _MOST_OUTPUTS and (columns := columns_of(value)):
            values += itertools.islice(columns[-1], _MOST_OUTPUTS)
    return list(filter(torch_calls.has_storage, values))


def shown_name(filename: str) -> str:
    """A file's name, or `Cell In[3]` for the file that IPython makes up for a cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    words = shell and shell.compile.format_code_name(filename)
    return " ".join(words) if words else filename


def source_at(filename: str, lineno: int) -> str:
    return linecache.getline(filename, lineno).strip()


def statement_at(filename: str, lineno: int) -> int:
    """The first line of the simple statement that `lineno` is part of."""
    return _statement_starts("".join(linecache.getlines(filename))).get(lineno, lineno)


@functools.lru_cache(maxsize=32)
def _statement_starts(source: str) -> dict[int, int]:
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return {}
    simple = (node for node in nodes if isinstance(node, ast.stmt) and not hasattr(node, "body"))
    return {
        line: node.lineno
        for node in simple
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }


# What recording gives to analysis: each allocation or free, with the place that caused it.


class Event(NamedTuple):
    time_ns: int
    record: MemoryRecord
    place: Place
    """The place to charge. In a backward pass, that is where forward made the autograd node."""
    is_backward: bool
    running: Place
    """Where the thread was, which in a backward pass is not `place`."""


def between_windows(time_ns: int = 0) -> Event:
    """The event for all that happened while a trial was not followed."""
    nowhere = Place("(between windows)", 0)
    return Event(time_ns, MemoryRecord(time_ns, "", 0, 0, 0, None, ()), nowhere, False, nowhere)
