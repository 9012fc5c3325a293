"""Carry out a decision on a trainable: make the class that Tune gets in its place.

Tune turns every trainable into a class, so functions, generators and classes are treated alike.
Tracing and moved config values each add a subclass with hooks. If the result is packed, Tune gets a
small stand-in for it, which cannot be a subclass, since that would bring its base along.
`worker/trainables.py` has what the methods of these classes do.
"""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from closure_probe.capture.objects.wrappers import file_of, stored_parameters
from closure_probe.capture.sizing.skeleton import Skeleton
from closure_probe.cluster.forwarders import forwarder, forwarding_class
from closure_probe.cluster.payloads import Payload, check_gpus, packed, skeleton_of
from closure_probe.compat import ray_core, ray_tune
from closure_probe.guards.decision import Decision, Offload, Pack, Submit, pass_unmoved
from closure_probe.guards.session import SESSION
from closure_probe.worker import trainables as in_worker
from closure_probe.worker.parcel import Parcel


@contextlib.contextmanager
def prepared(
    trainable: Any,
    decision: Decision,
    resources_per_trial: Any = None,
    *,
    keeps_name: bool = False,
    tickets: in_worker.Tickets | None = None,
) -> Iterator[Any]:
    """Yield `trainable` itself, a subclass, or a stand-in whose payload lasts for the block.

    Args:
        keeps_name: Tune leaves the result in its registry, from where it can be run again.
        tickets: Those for the values that were moved out of the config, if it may have labels.
    """
    unpacked = trainable
    if decision.settings.trace_memory:
        unpacked = ray_tune.named_like(_traced(as_class(unpacked)), trainable)
    if tickets is not None:
        unpacked = ray_tune.named_like(_configured(as_class(unpacked), tickets), trainable)
    if isinstance(decision, Submit):
        with decision.first_pass.lent(whole=not ray_tune.has_resources_function(trainable)):
            yield unpacked
        return
    real = as_class(unpacked)
    check_gpus(gpus_per_trial(real, resources_per_trial), decision)
    if isinstance(decision, Offload) or stored_parameters(trainable):
        ray_tune.auto_init()  # that is also when `with_parameters` stores its values
    with contextlib.ExitStack() as until_done:
        label = ray_tune.name_of(trainable) if keeps_name else None
        payload = until_done.enter_context(Payload(decision, label))
        try:
            ticket = payload.put(_parcel(trainable, real, decision, is_original=keeps_name))
            loads_late = decision.examination.plan.has_users_repairs
            submitted = ray_tune.named_like(_stand_in(real, ticket, loads_late), trainable)
            decision.first_pass.forget()
        except Exception as error:
            payload.close()
            pass_unmoved(error, decision)
            until_done.enter_context(decision.first_pass.lent())
            submitted = unpacked
        else:
            payload.announce()
            if keeps_name:
                until_done.callback(_retire, submitted, ticket, decision, payload)
        yield submitted


def as_class(trainable: Any) -> Any:
    """The class that Tune would make of `trainable`."""
    from ray.tune.trainable import wrap_function

    return trainable if isinstance(trainable, type) else wrap_function(trainable)


def gpus_per_trial(cls: type, resources_per_trial: Any) -> float | None:
    """The GPUs of each trial's own actor, or None if they depend on its config."""
    is_fixed, resources = ray_tune.fixed_resources(cls)
    if not is_fixed:
        return None
    asked = own_resources(resources or resources_per_trial)
    return float(asked.get("gpu") or asked.get("GPU") or 0)


def own_resources(resources: Any) -> dict[str, Any]:
    """What a trial's own actor gets of `resources`, in any form that Tune takes."""
    if isinstance(resources, dict | None):
        return resources or {}
    return {} if resources.head_bundle_is_empty else dict(resources.bundles[0])


def asked_resources(resources: Any) -> dict[str, Any]:
    """The same as `tune.with_resources` takes it, with Tune's default of one CPU."""
    own = dict(own_resources(resources))
    own.update(own.pop("custom_resources", {}))
    asked = {name.lower() if name in ("CPU", "GPU") else name: n for name, n in own.items()}
    return {name: int(n) if n == int(n) else n for name, n in asked.items()} or {"cpu": 1}


def _parcel(trainable: Any, real: type, decision: Pack, *, is_original: bool) -> Parcel:
    """A parcel that loads as `real`, which is `trainable` or a class around it."""
    root = real if ray_tune.has_resources_function(trainable) else trainable
    skeleton = skeleton_of(root, decision)
    if is_original and _works_on_plain_ray(decision) and decision.first_pass.record.has_users_code:
        skeleton = _of_a_copy(skeleton, decision)
    return packed(skeleton, decision, wrapper=real)


def _of_a_copy(skeleton: Skeleton, decision: Pack) -> Skeleton:
    """Load the trainable here and pickle it again, as Tune does before it sends it to a trial.

    The user's pickling code can tell two round trips from one. If the second fails, one will do.
    """
    from ray import cloudpickle

    try:
        copy = cloudpickle.loads(cloudpickle.dumps(skeleton.deferred()))
        return skeleton_of(copy, decision)._replace(root=skeleton.root)
    except Exception:
        return skeleton


def _works_on_plain_ray(decision: Pack) -> bool:
    is_accepted = decision.route.accepts(decision.report.total_bytes)
    return is_accepted and not decision.examination.plan.is_needed


def _retire(stand_in: Any, ticket: bytes, decision: Pack, payload: Payload) -> None:
    """After a run, leave the trainable's name to load as the real class, as on plain Ray."""
    if ray_core.is_connected():
        with contextlib.suppress(Exception):  # the run's own outcome matters more
            if payload.archive() and _works_on_plain_ray(decision):
                name, token = ray_tune.name_of(stand_in), stand_in._closure_probe_token
                ray_tune.replace_registered(name, token, ticket)


# Subclasses with hooks


def _with_hooks(real: type, hooks: Mapping[str, Callable[..., Any]]) -> Any:
    methods = {name: partial(in_worker.call_hook, hook, real, name) for name, hook in hooks.items()}
    return forwarding_class(real, real, methods)


def _traced(real: type) -> Any:
    """A subclass whose trials explain an out-of-memory error, and leave their trace."""
    hooks: dict[str, Any] = {"stop": in_worker.stop_tracing}
    for position, name in enumerate(ray_tune.working_methods(real)):
        hooks[name] = partial(in_worker.trace, file_of(real), position == 0)
    return _with_hooks(real, hooks)


def _configured(real: Any, tickets: in_worker.Tickets) -> Any:
    """A subclass whose config has the values, and whose results have the labels."""
    from ray.tune import Trainable

    hooks: dict[str, Any] = {"setup": in_worker.set_up, "reset": in_worker.reset}
    if ray_tune.is_plain_function_class(real):
        hooks = {ray_tune.RUN_FUNCTION: in_worker.run_function}
    elif real.__init__ is not Trainable.__init__:
        hooks["__init__"] = in_worker.configure
    if not ray_tune.fixed_resources(real)[0]:
        hooks["default_resource_request"] = in_worker.request_resources
    hooks = {name: partial(hook, tickets) for name, hook in hooks.items()}
    return _with_hooks(real, {**hooks, "get_auto_filled_metrics": in_worker.label_results})


# The stand-in


def is_stand_in(obj: object) -> bool:
    return isinstance(obj, type) and "_closure_probe_token" in vars(obj)


def original_of(obj: Any) -> Any:
    """The driver's class behind a stand-in, while that class lives. Otherwise None."""
    return SESSION.originals.get(obj._closure_probe_token) if is_stand_in(obj) else None


def _stand_in(real: Any, ticket: bytes, loads_late: bool) -> Any:
    """A small class that behaves as `real` does. `ticket` loads as `real`.

    With `loads_late`, each trial of a function trainable loads the function on its own thread.
    """
    from ray.tune.trainable import FunctionTrainable, Trainable

    base = FunctionTrainable if issubclass(real, FunctionTrainable) else Trainable
    get_real = in_worker.RealClass(uuid.uuid4().hex, ticket)
    SESSION.originals[get_real.token] = real

    of_instance, of_class, attributes = _members(real, base)
    methods: dict[str, Any] = {name: partial(in_worker.call_method, name) for name in of_instance}
    methods["__init__"] = partial(in_worker.construct, get_real)
    methods["__getattr__"] = in_worker.get_attribute
    if loads_late and ray_tune.is_plain_function_class(real):
        name = ray_tune.RUN_FUNCTION
        methods = {name: partial(in_worker.load_and_run, get_real, name)}
    for name in of_class:
        methods[name] = partial(in_worker.call_class_method, get_real, name)
    if real.__repr__ is not object.__repr__:  # Ray labels an actor's output with it
        methods["__repr__"] = partial(in_worker.describe, real.__name__)

    get_attribute = forwarder(partial(in_worker.get_class_attribute, get_real, attributes))
    metaclass = type("StandInType", (type,), {"__getattr__": get_attribute})
    stand_in = forwarding_class(real, base, methods, metaclass)
    stand_in._closure_probe_token = get_real.token  # it is in each pickle of this stand-in alone
    return stand_in


def _members(cls: type, base: type) -> tuple[list[str], list[str], frozenset[str]]:
    """The names of a class's methods, of its own static and class methods, and of all else."""
    methods, class_methods, attributes = [], [], set()
    for name in (name for name in dir(cls) if not name.startswith("__")):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            if member is not inspect.getattr_static(base, name, None):
                class_methods.append(name)
        elif inspect.isroutine(member) and callable(member) and hasattr(type(member), "__get__"):
            methods.append(name)
        else:
            attributes.add(name)
    return methods, class_methods, frozenset(attributes)
