"""Tasks and actors, which are decided on at their first call, just before Ray would export them."""

from __future__ import annotations

import functools
import pkgutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from closure_probe.capture.objects.wrappers import is_class, layers, name_of, parameter_names
from closure_probe.capture.sizing.reductions import Loan
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster import exports, following, payloads, shared_parts
from closure_probe.cluster.entry_point import EntryPoint
from closure_probe.cluster.payloads import PendingCalls
from closure_probe.compat import ray_core, ray_remote, ray_store, ray_workers
from closure_probe.compat.names import loaded_class
from closure_probe.guards import arguments, notices
from closure_probe.guards.arguments import ArgumentPath, Callee, Repeat
from closure_probe.guards.decision import Offload, Pack, Submit, decide, in_place, pass_unmoved
from closure_probe.guards.session import SESSION
from closure_probe.shipping import Deferred

CORE = EntryPoint(
    "tasks and actors",
    "ray",
    ray_remote.NEEDED_TO_MEASURE,
    features=(
        ray_remote.PACKING,
        ray_remote.METHODS,
        ray_core.OFFLOADING,
        ray_core.UNPINNED_REFS,
        ray_core.SIZE_LIMIT,
        ray_store.READING,
        ray_workers.IMPORT_PATH,
    ),
)

_OUTLIVES = "It could be needed after this process has ended, when offloaded data is gone"


@CORE.intercepts(ray_remote.SUBMIT_TASK, ray_remote.SUBMIT_ACTOR)
def _submit(
    submit: Any, remote: Any, /, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    if SESSION.running and kwargs and _is_trial(remote):
        kwargs = following.with_settings(kwargs)

    def call(args: Any, kwargs: Any) -> Any:
        if ray_remote.is_exported(remote):
            return submit(remote, args, kwargs, *more, **options)
        with SESSION.first_call_lock(remote):  # other threads wait here, and then find it done
            is_first = not ray_remote.is_exported(remote)
            with _prepare(remote, options).lent(whole=True) if is_first else Loan():
                return submit(remote, args, kwargs, *more, **options)

    submitted = _checked(call, lambda: _callee(remote), args, kwargs, is_method=False)
    # This call may have begun before there was an `Export` to go through.
    if isinstance(export := ray_remote.submission_route(remote), exports.Export):
        export.calls.add(submitted)
    return submitted


@CORE.intercepts(ray_remote.CALL_METHOD)
def _call_method(
    submit: Any, handle: Any, /, method: str, args: Any = None, kwargs: Any = None, **options: Any
) -> Any:
    def callee() -> Callee | None:
        terms, found = SESSION.terms_for(None), ray_remote.users_method(handle, method)
        return Callee(found[0], "method", found[1], terms) if terms and found else None

    call = functools.partial(submit, handle, method, **options)
    return _checked(call, callee, args, kwargs, is_method=True)


def _checked(
    submit: Any, callee: Callable[[], Callee | None], args: Any, kwargs: Any, *, is_method: bool
) -> Any:
    """Look for repeated arguments, and submit the call."""
    suspects = arguments.suspects_among(args or (), kwargs or {}, is_method)
    if not suspects or (called := arguments.watched(callee(), suspects)) is None:
        return submit(args, kwargs)
    if found := arguments.check_before(called, suspects):
        submit = functools.partial(submitted_once, submit, repeats=found)
        args, kwargs = args or (), kwargs or {}
    with arguments.checked_after(called, suspects):
        return submit(args, kwargs)


def _callee(remote: Any) -> Callee | None:
    if (terms := SESSION.terms_for(remote)) is None or not _is_the_users(remote):
        return None
    code = layers(remote)[-1]
    noun = "constructor" if is_class(code) else "task"
    return Callee(name_of(code), noun, parameter_names(code), terms)


def _prepare(remote: Any, options: dict[str, Any]) -> FirstPass:
    """Decide on `remote`, and offload or enclose it if that is the decision.

    Returns:
        What Ray is to be lent, if it is still to pickle the code.
    """
    code = ray_remote.body(remote)
    # With `get_if_exists` Ray exports nothing, unless it calls again without that option.
    if code is None or not _is_the_users(remote) or options.get("get_if_exists"):
        return FirstPass()
    decision = decide(code, exports.route_of(remote, options), owner=remote)
    if isinstance(decision, Submit):
        return decision.first_pass
    payloads.check_gpus(options.get("num_gpus") or 0, decision, options.get("runtime_env"))
    if isinstance(decision, Offload) and _is_safer_with_ray(decision, options):
        notices.warn_of_stepping_aside(decision.route, _OUTLIVES, decision.report)
        decision = in_place(decision.settings, decision.examination, decision.route)
    if isinstance(decision, Pack):
        try:
            exports.export(remote, decision)
            decision.first_pass.forget()
        except Exception as error:
            pass_unmoved(error, decision)
    return decision.first_pass


def _is_safer_with_ray(decision: Offload, options: dict[str, Any]) -> bool:
    """Whether to skip offloading: Ray accepts the size, and the code may outlive this process."""
    return decision.route.accepts(decision.report.total_bytes) and (
        exports.is_detached(options) or ray_remote.job_may_outlive_process()
    )


def _is_the_users(remote: Any) -> bool:
    """Whether the user made `remote`.

    Ray's own tasks are not checked. A Tune trial's actor was checked already, as a trainable.
    """
    return not ray_core.is_rays_own(ray_remote.body(remote)) and not _is_trial(remote)


def _is_trial(remote: Any) -> bool:
    code, trainable = ray_remote.body(remote), loaded_class("ray.tune.Trainable")
    is_trainable = trainable and isinstance(code, type) and issubclass(code, trainable)
    return bool(is_trainable and SESSION.running)


# Under `share`, store a repeated argument once, and pass the reference in its place.
#
# An object is known by the digest of its pickle, so one that has changed is stored anew. It stays
# stored while a call that was given it has not ended, as Ray's own copy would.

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
        given = _replaced_at(given, place, Deferred(_GET, ref) if len(place) > 1 else ref)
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
    own, rest = (
        shared_parts.objects_in(value),
        shared_parts.objects_in(_replaced_at(argument, keys, None)),
    )
    return id(argument) in own or shared_parts.share_anything(own, rest)


def _replaced_at(container: Any, keys: ArgumentPath, new: object) -> Any:
    """A copy of nested lists, tuples and dicts, with `new` at `keys`."""
    if not keys:
        return new
    copy = dict(container) if type(container) is dict else list(container)
    copy[keys[0]] = _replaced_at(container[keys[0]], keys[1:], new)
    return type(container)(copy)
