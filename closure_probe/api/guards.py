"""`guard`, `install` and `uninstall`: settings for everything that is submitted meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from closure_probe.cluster import hooks
from closure_probe.compat import other_pools
from closure_probe.guards import notices, tracebacks
from closure_probe.guards.session import SESSION, Watch
from closure_probe.report import Report
from closure_probe.settings import OnOversize, Settings, is_off
from closure_probe.sizes import Size
from closure_probe.step.trials import TracedTrial


class Guard:
    """The context manager that `guard` returns. It can be entered more than once."""

    def __init__(self, settings: Settings) -> None:
        self.reports: list[Report] = []
        """One for each submission, in order, those inside inner guards included."""
        self.trials: list[TracedTrial] = []
        """Under `trace_memory=True`, each trial of the runs that have ended, with its peak."""
        self._settings = settings
        self._entries: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> Guard:
        watch = Watch(self._settings, self.reports.append, trials=self.trials)
        entry = contextlib.nullcontext() if is_off() else self._watching(watch)
        entry.__enter__()
        self._entries.append(entry)
        return self

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        self._entries.pop().__exit__(None, None, None)
        if error is not None and not is_off():
            tracebacks.add_path(error)

    @contextlib.contextmanager
    def _watching(self, watch: Watch) -> Iterator[None]:
        signs, seen = other_pools.signs(), len(self.reports)
        with hooks.watched(watch):
            yield
        is_idle = len(self.reports) == seen and not SESSION.knows_portable
        is_idle = is_idle and not any(outer.settings for outer in SESSION.watches)  # it will tell
        if is_idle and (started := {kind for kind, _ in other_pools.signs() - signs}):
            notices.log_nothing_seen(min(started))


def guard(
    budget: Size | None = None,
    on_oversize: OnOversize | None = None,
    *,
    copy_on_write: bool = True,
    trace_memory: bool = False,
    repair: bool = False,
    leave: Iterable[str] = (),
    share: bool = False,
) -> Guard:
    """Measure all code that is submitted to Ray inside a `with` block, and act if it is large.

    Args:
        budget: The largest trainable that goes to Ray as it is. Ray's own limit caps it. The
            default is `CLOSURE_PROBE_BUDGET`, or "10MB".
        on_oversize: "offload" moves a larger one to the object store, "raise" raises
            `ClosureTooLargeError`, and "warn" issues `ClosureSizeWarning` and goes on. The
            default is `CLOSURE_PROBE`, or "offload".
        copy_on_write: Let trials on a node share offloaded tensors and arrays until they write to
            them. False gives each trial a full copy.
        trace_memory: Trace memory inside Tune's trials, so that an out-of-memory error reaches the
            driver with the line that caused it.
        repair: Rebuild in the worker what cannot travel, such as locks and compiled functions, and
            leave the rest behind as placeholders that raise when they are used. Heavy values in a
            `param_space` move to the object store.
        leave: Patterns for paths to leave behind in the same way, such as "self.*_history".
        share: Have the workers on a node also share the data that Ray stores by itself: values of
            `tune.with_parameters`, and what Train and Data are given. Small tensors are shared too,
            and a repeated argument is stored once.
    """
    return Guard(
        Settings.parse(budget, on_oversize, copy_on_write, trace_memory, repair, leave, share)
    )


def install(
    budget: Size | None = None,
    on_oversize: OnOversize | None = None,
    *,
    copy_on_write: bool = True,
    trace_memory: bool = False,
    repair: bool = False,
    leave: Iterable[str] = (),
    share: bool = False,
) -> Guard:
    """Enter a `guard` that lasts until `uninstall`. Installing again replaces it."""
    replacement = Guard(
        Settings.parse(budget, on_oversize, copy_on_write, trace_memory, repair, leave, share)
    )
    uninstall()
    return SESSION.installed.enter_context(replacement)


def uninstall() -> None:
    """Leave the guard that `install` entered, if there is one."""
    SESSION.installed.close()
