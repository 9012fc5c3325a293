"""Ray Tune's private names, each with the reason that no public one serves."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.compat.names import Feature, is_a, loaded_class
from closure_probe.compat.ray_core import is_connected
from closure_probe.compat.ray_store import is_ref

TUNER_VALIDATION = "ray.tune.impl.tuner_internal:TunerInternal._validate_trainable"
"""Where a new `Tuner` pickles its trainable, only to see whether it can. No hook runs sooner."""

TUNER_FIT = "ray.tune.impl.tuner_internal:TunerInternal.fit"
"""Where a `Tuner` deep-copies its `param_space`, which no public attribute gives us before that."""

PARAMETERS = Feature(
    "list or check the values of an earlier tune.with_parameters",
    (
        "ray.tune.registry:_ParameterRegistry.__init__@to_flush",
        "ray.tune.registry:_ParameterRegistry.__init__@references",
        "ray._private.worker:_post_init_hooks",
    ),
)
PACKING = Feature(
    "offload, repair or trace trainables, or apply leave= to them",
    (
        "ray.tune.tune:_ray_auto_init",
        "ray.tune.registry:_global_registry.prefix",
        "ray.tune.registry:_Registry.register@_to_flush",
        "ray.tune.registry:_make_key",
        "ray.tune.trainable.function_trainable:FunctionTrainable._trainable_func",
        "ray.tune.trainable.function_trainable:wrap_function@_resources",
        "ray.tune.experiment:Experiment.get_trainable_name@_name",
        "ray.tune.progress_reporter:_detect_progress_metrics@_progress_metrics",
        "ray.experimental.internal_kv:_internal_kv_get",
        "ray.experimental.internal_kv:_internal_kv_put",
    ),
)
IDLE_SESSION = Feature(
    "give a trainable its context while it plans",
    (
        "ray.train._internal.session:_session",
        "ray.tune.trainable.trainable:Trainable.train@_iteration",
    ),
)
NAMES = (TUNER_VALIDATION, TUNER_FIT, *IDLE_SESSION.names, *PARAMETERS.names, *PACKING.names)

_WRAPPER_MODULES = ("ray.tune.trainable.util", "ray.tune.trainable.function_trainable")
_PICKLED_REF_BYTES = 200

# Tune's wrappers are closures, and they do not set `__wrapped__`.


def is_wrapper(obj: Any) -> bool:
    """Whether `obj` is a function or class that Tune made around a trainable."""
    if type(obj) is types.FunctionType:
        return obj.__globals__.get("__name__") in _WRAPPER_MODULES and bool(obj.__closure__)
    is_class = issubclass(type(obj), type)
    return is_class and obj.__module__ in _WRAPPER_MODULES and obj.__name__ != "FunctionTrainable"


def _free_variables(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def wrapped(wrapper: Any) -> Any:
    """What `with_parameters`, `with_resources` or `wrap_function` was given, or None."""
    if type(wrapper) is types.FunctionType:
        return _free_variables(wrapper).get("trainable")
    if "_trainable_func" in vars(wrapper):
        return _free_variables(wrapper._trainable_func).get("train_func")
    return wrapper.__bases__[0]


def stored_parameters(wrapper: Any) -> dict[str, Any]:
    """The keywords given to `with_parameters`: values before `ray.init()`, refs after it."""
    registry, keys = _parameter_registry(wrapper)
    held = {**registry.get("references", {}), **registry.get("to_flush", {})}
    return {name: held[key] for name, key in keys.items() if key in held}


def intercept_flush(wrapper: Any, replace: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Have the values that wait for `ray.init()` pass through `replace` before Tune stores them.

    Returns:
        Those values by keyword, or nothing if they were intercepted before.
    """
    registry, keys = _parameter_registry(wrapper)
    waiting = registry.get("to_flush", {})
    names = {key: name for name, key in keys.items() if key in waiting and not is_ref(waiting[key])}
    hooks = sys.modules["ray._private.worker"]._post_init_hooks if names else []
    if any(getattr(hook, "waiting", None) is waiting for hook in hooks):
        return {}

    def before_flush() -> None:
        waiting.update({k: replace(name, waiting[k]) for k, name in names.items() if k in waiting})

    vars(before_flush)["waiting"] = waiting
    hooks.insert(0, before_flush)
    return {name: waiting[key] for key, name in names.items()}


def _parameter_registry(wrapper: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The attributes of a wrapper's registry, and the key there for each keyword."""
    function = wrapper if type(wrapper) is types.FunctionType else vars(wrapper).get("setup")
    variables = _free_variables(function) if function else {}
    if "parameter_registry" not in variables or not PARAMETERS.works():
        return {}, {}
    keys = {name: variables.get("prefix", "") + name for name in sorted(variables["keys"])}
    return vars(variables["parameter_registry"]), keys


def is_parameter_registry(cls: type) -> bool:
    """Whether it is `with_parameters`' registry, which has values until Ray starts, then refs."""
    return cls is loaded_class("ray.tune.registry._ParameterRegistry")


def reduce_unflushed_registry(obj: Any) -> tuple[Any, ...] | None:
    """Reduce `with_parameters`' registry to about what it will be after `ray.init()`."""
    if not is_parameter_registry(type(obj)) or not vars(obj).get("to_flush"):
        return None
    references = {key: bytes(_PICKLED_REF_BYTES) for key in obj.to_flush}
    return type(obj), (), {"to_flush": {}, "references": references}


def stays_on_driver(obj: object) -> bool:
    """Whether `obj` is a `tune.sample_from`, which runs on the driver and sends nothing."""
    return is_a(obj, "ray.tune.search.sample.Function")


def is_choice(obj: object) -> bool:
    """Whether `obj` is a `tune.choice`, which keeps its options in `categories`."""
    return is_a(obj, "ray.tune.search.sample.Categorical")


def auto_init() -> None:
    """Start Ray exactly as `tune.run` is about to."""
    from ray.tune.tune import _ray_auto_init

    _ray_auto_init(entrypoint="tune.run(...)")


def fixed_resources(cls: Any) -> tuple[bool, Any]:
    """Whether a trainable class asks for the same resources for every config, and for which."""
    from ray.tune import Trainable

    request = cls.default_resource_request.__func__
    if request is Trainable.default_resource_request.__func__:
        return True, None
    if not is_wrapper(request):
        return False, None
    variables = _free_variables(request)
    resources = variables.get("pgf", variables.get("resources"))
    return resources is None or hasattr(resources, "required_resources"), resources


def has_resources_function(trainable: Any) -> bool:
    """Whether Tune's class for a function will hold more code of the user's than that function."""
    resources = None if isinstance(trainable, type) else getattr(trainable, "_resources", None)
    return callable(resources) and not hasattr(resources, "required_resources")


def name_of(trainable: Any) -> str:
    """The name under which Tune registers `trainable`."""
    from ray.tune import Experiment

    return str(Experiment.get_trainable_name(trainable))


def named_like(stand_in: Any, trainable: Any) -> Any:
    """Return `stand_in`, with the attributes from which Tune names trials and picks columns."""
    stand_in._name = name_of(trainable)
    if hasattr(trainable, "_progress_metrics"):
        stand_in._progress_metrics = trainable._progress_metrics
    return stand_in


TRAINABLE_MARKS = ("_name", "_resources", "_progress_metrics", "__mixins__")
"""The attributes that Tune reads from a function trainable."""


@contextlib.contextmanager
def registered_meanwhile(name: str, trainable: Any) -> Iterator[None]:
    """Register `trainable` for the block, and then put back, byte for byte, what `name` had."""
    from ray.experimental import internal_kv
    from ray.tune import registry

    key = _registry_key(name)
    pickled = internal_kv._internal_kv_get(key)
    try:
        registry.register_trainable(name, trainable)
        yield
    finally:
        if is_connected():
            internal_kv._internal_kv_put(key, pickled, overwrite=True)


def replace_registered(name: str, token: str, pickled: bytes) -> None:
    """Register `pickled` as `name`, unless a pickle without `token` has taken that name since."""
    from ray.experimental import internal_kv

    key = _registry_key(name)
    if token.encode() in (internal_kv._internal_kv_get(key) or b""):
        internal_kv._internal_kv_put(key, pickled, overwrite=True)


def registered_size(name: str) -> int:
    """The length of the pickle that Tune has made of a registered trainable."""
    from ray.experimental import internal_kv
    from ray.tune import registry

    waiting = registry._global_registry._to_flush.get((registry.TRAINABLE_CLASS, name))
    return len(waiting or internal_kv._internal_kv_get(_registry_key(name)) or b"")


def _registry_key(name: str) -> Any:
    from ray.tune import registry

    return registry._make_key(registry._global_registry.prefix, registry.TRAINABLE_CLASS, name)


RUN_FUNCTION = "_trainable_func"
"""The method in which the class of a function trainable calls the function, on its own thread."""


def is_plain_function_class(cls: type) -> bool:
    """Whether `cls` is a function trainable's class, and sets up and steps as Tune's own does."""
    from ray.tune.trainable import FunctionTrainable

    methods = "__init__", "setup", "step", "reset", "cleanup"
    return all(getattr(cls, name) is getattr(FunctionTrainable, name) for name in methods)


def working_methods(cls: type) -> tuple[str, ...]:
    """The methods in which a trainable class runs the user's code, in the order of their calls."""
    return (RUN_FUNCTION,) if hasattr(cls, RUN_FUNCTION) else ("setup", "step")


@contextlib.contextmanager
def idle_session(folder: str, report: Callable[..., None], **more: Any) -> Iterator[None]:
    """Let a trainable ask for its context outside a trial, and have `tune.report` call `report`.

    A worker of Train V1 has the same kind of session, with `more` in it.
    """
    if not IDLE_SESSION.works():
        yield  # Tune then warns at each such call, and does nothing
        return
    names = dict.fromkeys(("experiment_name", "trial_name", "trial_id", "run_id"), "plan")
    unset = dict.fromkeys(("loaded_checkpoint", "world_rank", "trial_resources", "storage"))
    members = {**names, **unset, "trial_dir": folder, "metadata": {}, "report": report, **more}
    with session_replaced(types.SimpleNamespace(**members)):
        yield


@contextlib.contextmanager
def session_replaced(session: object) -> Iterator[None]:
    """Have Tune and Train V1 find that session, or with None no session, during the block."""
    names = vars(sys.modules["ray.train._internal.session"])
    before, names["_session"] = names.get("_session"), session
    try:
        yield
    finally:
        names["_session"] = before


def count_iteration(trainable: Any) -> None:
    """Advance a class's `iteration`. `train` would do that, but it needs a real storage."""
    trainable._iteration += 1
