"""The state of guards: which are open, Ray's hooks, and the payloads that are held.

Other state has other owners. The open memory trace is in `step/open_traces.py`, and the describers
and repairs that users register are beside the built-in ones.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.capture.objects.wrappers import MARK, is_class, is_code, layers
from closure_probe.report import Report
from closure_probe.settings import Settings, is_off

Listener = Callable[[Report], None]


@dataclass(frozen=True, eq=False)
class Watch:
    """An open guard.

    One without settings only gets the report on each submission, as tests need.
    """

    settings: Settings | None
    listener: Listener
    thread: int = field(default_factory=threading.get_ident)
    tried: set[str] = field(default_factory=set)
    trials: list[Any] = field(default_factory=list)
    """It gets each traced trial."""
    on_search: Callable[[Any, dict[str, Any]], None] | None = None
    """Is called with the first argument and the keywords of each `tune.run`, before that starts.

    For a Trainer's `fit`, or a new `Tuner` of a Trainer, it gets the Trainer.
    """
    results_folder: str | None = None
    """Where each new `Tuner` is to write, in place of the user's storage."""


class Terms(NamedTuple):
    """What applies to one submission."""

    settings: Settings | None
    """None leaves the code alone, whatever its size."""
    listeners: list[Listener]
    tried: set[str]
    """The patterns of `leave` that have matched in this guard, or have been warned about."""
    guards: Sequence[Listener] = ()
    """The listeners that belong to guards, and so fail no test."""


class Session:
    """The guard state of one process. Threads share it, since libraries call Ray from their own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.watches: list[Watch] = []
        self.installed = contextlib.ExitStack()
        """The guard that `install` entered."""

        self.hooks = contextlib.ExitStack()
        """Closing this restores Ray."""
        self.hooked: dict[str, list[str]] = {}
        """The names of the functions that those hooks intercept, by the module they wait for."""
        self.hook_users: set[object] = set()
        """The watches, and one token for all probes. Ray is hooked while there is any."""

        self.running: dict[object, Any] = {}
        """The trainables of the runs in progress, which have been decided on already."""
        self.originals: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The driver's own class behind each stand-in, by the stand-in's token."""
        self.registered: dict[str, contextlib.ExitStack] = {}
        """The payload behind each name that was too large for Tune's registry."""
        self.pending_calls: list[Any] = []
        """Each holds a task's or an actor's payload. A thread reviews them while there are any."""
        self._first_calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.arguments: dict[tuple[Any, ...], Any] = {}
        """What is known of the objects that tasks were called with. It keeps none of them alive."""
        self.bound: set[tuple[str, int]] = set()
        """The name and size of each deployment that was decided on at `.bind()`."""
        self.deployed: dict[str, int] = {}
        """The size of each deployment that was deployed, by its name."""
        self.knows_portable = False
        """Whether the program has called `portable`, and so needs no hint of it."""
        self.held_for_good: list[Any] = []
        """Payloads that other processes may need at any time, and so are never freed."""

    @contextlib.contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Apply `watch` to the submissions that are made during the block."""
        self.watches.append(watch)
        try:
            yield
        finally:
            self.watches.remove(watch)
            for memory in (self.arguments, self.bound, self.deployed):
                memory.clear()

    def release_hooks(self, user: object) -> None:
        """Note that `user` needs the hooks no more, and restore Ray if nobody else does."""
        with self.lock:
            self.hook_users.discard(user)
            if not self.hook_users:
                self.hooks.close()

    def own_watches(self) -> list[Watch]:
        """A thread that has opened a guard ignores the guards of other threads."""
        everyones = self.watches.copy()
        return [watch for watch in everyones if watch.thread == threading.get_ident()] or everyones

    def terms_for(self, code: Any) -> Terms | None:
        """The settings and listeners for `code`, or None if nobody is interested in it.

        The settings are those of the code's own probe, or else of the innermost guard.
        """
        watches = self.own_watches()
        guard = next((watch for watch in reversed(watches) if watch.settings), None)
        settings, tried = settings_of(code), set[str]()
        if guard and not settings:
            settings, tried = guard.settings, guard.tried
        settings = None if is_off() else settings
        listeners = [watch.listener for watch in watches if settings or not watch.settings]
        guards = [watch.listener for watch in watches if watch.settings]
        return Terms(settings, listeners, tried, guards) if settings or listeners else None

    @contextlib.contextmanager
    def run_of(self, trainable: Any) -> Iterator[None]:
        """Mark `trainable` as decided on during the block, so that no hook measures it again."""
        key = object()
        self.running[key] = trainable
        try:
            yield
        finally:
            del self.running[key]

    def first_call_lock(self, remote: object) -> Any:
        """The lock under which one task or actor class is decided on, and exported."""
        with self.lock:
            return self._first_calls.setdefault(id(remote), threading.RLock())

    def is_running(self, trainable: Any) -> bool:
        return any(trainable is running for running in list(self.running.values()))


SESSION = Session()


# The settings that `probe` leaves on a trainable, and how they are found behind wrappers.


def mark(code: Any, settings: Settings) -> None:
    """Leave `settings` on `code`, as plain values that a worker can load without this package."""
    assign = setattr if is_class(code) else object.__setattr__
    assign(code, MARK, dataclasses.astuple(settings))


def settings_of(code: Any) -> Settings | None:
    """The settings of the outermost probe on `code`, or None if it has none."""
    for holder in _holders(code):
        if type(values := inspect.getattr_static(holder, MARK, None)) is tuple:
            return Settings(*values)
    return None


def _holders(code: Any) -> Iterator[Any]:
    """Everything that could carry a probe of `code`, from the outside in."""
    stack = layers(code)
    yield from stack
    yield inspect.getattr_static(type(stack[-1]), "__call__", None)
    yield from (layer.__self__ for layer in stack if type(layer) is types.MethodType)
    if is_class(stack[-1]):
        members = (member for base in stack[-1].__mro__ for member in vars(base).values())
        yield from filter(is_code, members)
