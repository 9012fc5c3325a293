"""Under `share`, store a repeated argument once, and pass the reference in its place.

An object is known by the digest of its pickle, so one that has changed is stored anew. It stays
stored while a call that was given it has not ended, as Ray's own copy would.
"""

from __future__ import annotations

import pkgutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from closure_probe.cluster import shared_parts
from closure_probe.cluster.payloads import PendingCalls
from closure_probe.compat import ray_core, ray_remote
from closure_probe.guards.arguments import ArgumentPath, Repeat
from closure_probe.shipping import Deferred

_GET = Deferred(pkgutil.resolve_name, "ray:get")


class _Stored:
    """One stored argument, which is kept as a payload is."""

    lasts_for_job = True  # each call holds it too, so we may let go at any time

    def __init__(self, ref: Any) -> None:
        self.ref, self.calls = ref, PendingCalls(self, self)
        self.calls.start()

    def archive(self) -> bool:
        return True

    def close(self) -> None:
        self.ref = None


_by_digest: weakref.WeakValueDictionary[bytes, _Stored] = weakref.WeakValueDictionary()


def submitted_once(
    submit: Callable[[Any, Any], Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    repeats: list[Repeat],
) -> Any:
    """Call `submit(args, kwargs)`, with a reference in place of each repeat that allows it."""
    if not ray_core.is_connected():
        return submit(args, kwargs)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    used, replaced = [], list[ArgumentPath]()
    for place, value, digest in reversed(repeats):  # the innermost first: its holder may change
        holds_replaced = any(other[: len(place)] == place for other in replaced)
        if holds_replaced or (len(place) > 1 and _is_tied(value, given[place[0]], place[1:])):
            continue
        stored, ref = _stored(value, digest)
        # Ray resolves a reference only if it is a whole argument.
        given = _with(given, place, Deferred(_GET, ref) if len(place) > 1 else ref)
        used.append(stored)
        replaced.append(place)
    submitted = submit([given.pop(n) for n in range(len(args))], given)
    if not ray_remote.is_actor_handle(submitted):
        for stored in used:
            stored.calls.add(submitted)
    return submitted


def _stored(value: object, digest: bytes) -> tuple[_Stored, Any]:
    import ray

    stored = _by_digest.get(digest)
    ref = stored.ref if stored and stored.calls.job == ray_remote.current_job() else None
    if stored is None or ref is None:
        ref = ray.put(value)
        stored = _by_digest[digest] = _Stored(ref)
    return stored, ref


def _is_tied(value: object, argument: Any, keys: ArgumentPath) -> bool:
    """Whether `value` shares objects with the rest of its argument. Two pickles would part them."""
    own, rest = shared_parts.objects_in(value), shared_parts.objects_in(_with(argument, keys, None))
    return id(argument) in own or shared_parts.share_anything(own, rest)


def _with(container: Any, keys: ArgumentPath, new: object) -> Any:
    """A copy of nested lists, tuples and dicts, with `new` at `keys`."""
    if not keys:
        return new
    copy = dict(container) if type(container) is dict else list(container)
    copy[keys[0]] = _with(container[keys[0]], keys[1:], new)
    return type(container)(copy)
