"""The one owner of the guard's state: who is watching, Ray's hooks, and what is held."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from closure_probe.report import Report
from closure_probe.submission import marks
from closure_probe.submission.settings import Settings, is_off

Listener = Callable[[Report], None]


@dataclass(frozen=True, eq=False)
class Watch:
    """An open guard or, without settings, a test that only wants each submission's report."""

    settings: Settings | None
    listener: Listener
    thread: int = field(default_factory=threading.get_ident)
    tried: set[str] = field(default_factory=set)


class Terms(NamedTuple):
    """What applies to one submission."""

    settings: Settings | None
    """None leaves the code alone, whatever its size."""
    listeners: list[Listener]
    tried: set[str]
    """The patterns of `leave` that have matched in this guard, or have been warned about."""


class Session:
    """The state of one process. It is not a thread's, since libraries call Ray from their own."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.watches: list[Watch] = []
        self.installed = contextlib.ExitStack()
        """The guard that `install` entered."""

        self.hooks = contextlib.ExitStack()
        """Closing this restores Ray."""
        self.hook_users: set[object] = set()
        """The watches, and one token for all probes. Ray is hooked while there is any."""

        self.running: dict[object, Any] = {}
        """The trainables of the runs in progress, which have been decided on already."""
        self.originals: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        """The driver's own class behind each stand-in, by the stand-in's token."""
        self.registered: dict[str, contextlib.ExitStack] = {}
        """The payload behind each name that was too large for Tune's registry."""
        self.leases: list[Any] = []
        """The payloads of tasks and actors. A thread looks after them while there are any."""
        self._first_calls: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.arguments: dict[tuple[Any, ...], object] = {}
        """What is known of the objects that tasks were called with. None is kept alive."""
        self.held_for_good: list[Any] = []
        """What has to outlast any reference to it that this process can see."""

    @contextlib.contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        """Apply `watch` to the submissions that are made during the block."""
        self.watches.append(watch)
        try:
            yield
        finally:
            self.watches.remove(watch)
            self.arguments.clear()

    def release_hooks(self, user: object) -> None:
        """Strike `user` off, and restore Ray if nobody else needs it hooked."""
        with self.lock:
            self.hook_users.discard(user)
            if not self.hook_users:
                self.hooks.close()

    def terms_for(self, code: Any) -> Terms | None:
        """The settings and listeners for `code`, or None if nobody is interested in it.

        The code's own probe gives the settings, and failing that the innermost guard. A thread that
        has watches of its own is not subject to other threads'.
        """
        everyones = self.watches.copy()
        watches = [w for w in everyones if w.thread == threading.get_ident()] or everyones
        guard = next((watch for watch in reversed(watches) if watch.settings), None)
        settings, tried = marks.settings_of(code), set[str]()
        if guard and not settings:
            settings, tried = guard.settings, guard.tried
        settings = None if is_off() else settings
        listeners = [watch.listener for watch in watches if settings or not watch.settings]
        return Terms(settings, listeners, tried) if settings or listeners else None

    @contextlib.contextmanager
    def run_of(self, trainable: Any) -> Iterator[None]:
        """Count `trainable` as decided on during the block, wherever Tune passes it next."""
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
        return any(trainable is each for each in list(self.running.values()))


SESSION = Session()
