"""Hold a payload until the tasks and actors that may still load it are over.

Passing it as an argument would have Ray do this, but that slows every call, and Ray does not keep
an actor's arguments for its restarts. So one thread looks at all leases a few times a second.
It watches a task through its first result, which is therefore held until the next look.
"""

from __future__ import annotations

import collections
import threading
import time
import weakref
from typing import Any, Protocol

from closure_probe.compat import ray_remote
from closure_probe.errors import describe_error
from closure_probe.submission.notices import logger
from closure_probe.submission.session import SESSION

_PAUSE_SECONDS = 0.25
_MOST_PER_LOOK = 10_000


class Held(Protocol):
    """What a lease needs of a `Payload`."""

    is_archived: bool

    def archive(self) -> bool: ...

    def close(self) -> None: ...


class Lease:
    """A payload, and what may still need it: the remote function or class, and its calls."""

    def __init__(self, payload: Held, holder: object) -> None:
        self.payload, self.job = payload, ray_remote.current_job()
        self.is_shared = False
        """Whether something that we cannot watch, such as another process, may need it too."""
        self._holder = weakref.ref(holder)
        self._tasks: collections.deque[Any] = collections.deque()
        self._actors: collections.deque[str] = collections.deque()

    def start(self) -> None:
        """Have the background thread look after this lease. The first lease starts that thread."""
        with SESSION.lock:
            SESSION.leases.append(self)
            if len(SESSION.leases) == 1:
                threading.Thread(target=_keep, name="closure_probe", daemon=True).start()

    def extend_for(self, submitted: Any) -> None:
        """Keep the payload until a task or actor has ended.

        `submitted` is what `.remote()` returned.
        """
        import ray

        if type(submitted) is ray.ObjectRef:
            self._tasks.append(submitted)
        elif isinstance(submitted, list):
            self._tasks.append(submitted[0])
        elif ray_remote.is_actor_handle(submitted):
            self._actors.append(ray_remote.actor_id(submitted))
        elif isinstance(submitted, ray.ObjectRefGenerator):
            self._tasks.append(submitted.completed())
        else:
            self.is_shared = True

    def review(self) -> bool:
        """Forget the calls that have ended.

        If nothing needs the payload, free it and return True.
        """
        import ray

        is_idle = self.payload.is_archived or self._holder() is None
        count = min(len(self._tasks), _MOST_PER_LOOK)
        if refs := list({self._tasks.popleft() for _ in range(count)}):
            self._tasks += ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[1]
        while is_idle and self._actors and ray_remote.is_dead(self._actors[0]):
            self._actors.popleft()
        if not is_idle or self._tasks or self._actors:
            return False
        if self.payload.archive() or not self.is_shared:
            self.payload.close()
        else:
            SESSION.held_for_good.append(self.payload)
        return True

    def end(self) -> None:
        """Stop noting calls. Nothing reviews them any more, so they would pile up."""
        self._tasks, self._actors = collections.deque(maxlen=0), collections.deque(maxlen=0)


def _keep() -> None:
    while True:
        time.sleep(_PAUSE_SECONDS)
        over = [lease for lease in SESSION.leases.copy() if _is_over(lease)]
        with SESSION.lock:
            SESSION.leases[:] = [lease for lease in SESSION.leases if lease not in over]
            if not SESSION.leases:
                return


def _is_over(lease: Lease) -> bool:
    with ray_remote.connection_held():
        if lease.job != ray_remote.current_job():
            # Dropping a reference while an older Ray shuts down ends the process.
            SESSION.held_for_good.append(lease)
            return True
        try:
            if not lease.review():
                return False
        except Exception as error:
            logger.warning("closure_probe keeps a payload for good: %s", describe_error(error))
            SESSION.held_for_good.append(lease.payload)
        lease.end()
        return True
