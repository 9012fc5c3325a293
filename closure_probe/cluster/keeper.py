"""Hold a payload until the tasks and actors that may still load it are over.

Passing it as an argument would have Ray do this, but that slows every call, and Ray does not keep
an actor's arguments for its restarts.
"""

from __future__ import annotations

import collections
import threading
import time
from typing import Any

from closure_probe.compat import ray_remote
from closure_probe.submission.session import SESSION

_PAUSE_SECONDS = 0.25
_MOST_PER_LOOK = 10_000


class Keeper:
    """While anything is pending, a thread holds this object, and with it the payload."""

    def __init__(self, payload: object) -> None:
        self._payload = payload
        self._job = ray_remote.current_job()
        self._pending: collections.deque[Any] = collections.deque()
        self._lock = threading.Lock()
        self._is_watching = False

    def keep_for(self, submitted: Any) -> None:
        """`submitted` is what `.remote()` returned."""
        with self._lock:
            self._pending.append(_end_of(submitted))
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, name="closure_probe", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with ray_remote.connection_held():
                if self._job != ray_remote.current_job():
                    # Dropping a reference while an older Ray shuts down ends the process.
                    SESSION.held_for_good.append(self)
                    return
                self._drop_finished()
            with self._lock:
                if not self._pending:
                    self._is_watching = False
                    return

    def _drop_finished(self) -> None:
        import ray

        ends = [self._pending.popleft() for _ in range(min(len(self._pending), _MOST_PER_LOOK))]
        if refs := [end for end in ends if isinstance(end, ray.ObjectRef)]:
            self._pending += ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1]
        actors = (end for end in ends if isinstance(end, str))
        self._pending += [actor for actor in actors if not ray_remote.is_dead(actor)]
        if None in ends:
            self._pending.append(None)


def _end_of(submitted: Any) -> Any:
    """A reference that is ready when a task ends, an actor's id, or None if there is no telling."""
    import ray

    if type(submitted) is ray.ObjectRef or submitted is None:
        return submitted
    if isinstance(submitted, list):
        return submitted[0]
    if isinstance(submitted, ray.actor.ActorHandle):
        return ray_remote.actor_id(submitted)
    return submitted.completed() if isinstance(submitted, ray.ObjectRefGenerator) else None
