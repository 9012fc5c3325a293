"""The label that stands for a value in a config, and the trainable class that exchanges the two."""

from __future__ import annotations

import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from closure_probe.compat import ray_tune


def label_class() -> type:
    """Make the class of labels.

    It goes by value, since Tune saves labels in files that others read.
    """

    class MovedByClosureProbe:
        def __init__(self, path: str, what: str) -> None:
            self.closure_probe_path, self.what = path, what

        def __repr__(self) -> str:
            return f"<{self.closure_probe_path}: {self.what}>"

        def __eq__(self, other: object) -> bool:
            return type(other).__name__ == type(self).__name__ and repr(other) == repr(self)

        def __bool__(self) -> bool:
            """Restarting a trial, Tune takes any true object here for a placeholder of its own."""
            return False

        def __hash__(self) -> int:
            return hash(self.closure_probe_path)

    return MovedByClosureProbe


def path_of(value: Any) -> str:
    """The path that `value` is the label for. It is empty for anything else."""
    return str(value.closure_probe_path) if type(value).__module__ == __name__ else ""


def swapper() -> Callable[[Any, Callable[[Any], Any]], Any]:
    """A function that replaces things inside a config, which it copies only as far as needed."""

    def swap(config: Any, replace: Callable[[Any], Any]) -> Any:
        if (new := replace(config)) is not config:
            return new
        if isinstance(config, dict):
            pairs = [(key, old, swap(old, replace)) for key, old in dict.items(config)]
            if all(old is new for _, old, new in pairs):
                return config
            is_tunes = type(config).__module__.startswith("ray.")
            copy = type(config)(config) if is_tunes else config.copy()
            copy.update({key: new for key, _, new in pairs})
            return copy
        if type(config) in (list, tuple):
            items = [swap(item, replace) for item in config]
            is_same = all(new is old for new, old in zip(items, config, strict=True))
            return config if is_same else type(config)(items)
        return config

    return swap


def configured_class(real: Any, tickets: dict[str, bytes], *, asks_for_resources: bool) -> type:
    """A subclass of `real` whose config has the values, and whose results have the labels.

    `tickets[path]` is a pickle of a function that returns `{path: value}`. The other tickets load
    as lists of the objects that several values share.
    """
    from ray.tune.trainable import Trainable

    swap, labels_module, run_function = swapper(), __name__, ray_tune.RUN_FUNCTION
    is_early = real.__init__ is not Trainable.__init__  # the user's own may read the config

    def with_values(config: Any, labels: dict[int, Any]) -> Any:
        """Put the values into `config`. `labels` gains the label of each, by the value's `id`."""
        values: dict[str, Any] = {}
        load_part = functools.cache(lambda name: pickle.loads(tickets[name]))

        def note_carried(label: Any) -> Any:
            if type(label).__module__ == labels_module:
                values.update(getattr(label, "carried", {}))
            return label

        def fetch(label: Any) -> Any:
            if type(label).__module__ != labels_module:
                return label
            if (path := label.closure_probe_path) not in values:
                if path not in tickets:
                    raise RuntimeError(
                        f"closure_probe moved {path} out of this experiment's files. To restore "
                        "the experiment, give it the same param_space again."
                    )
                values[path] = pickle.loads(tickets[path])()[path]
            labels[id(values[path])] = label, values[path]
            return values[path]

        thread = vars(threading.current_thread())
        thread["closure_probe_get_shared"] = lambda name, position: load_part(name)[position]
        try:
            return swap(swap(config, note_carried), fetch)
        finally:
            del thread["closure_probe_get_shared"]

    def with_labels(metrics: Any, labels: dict[int, Any]) -> Any:
        if "config" in metrics:
            metrics["config"] = swap(metrics["config"], lambda v: labels.get(id(v), (v,))[0])
        return metrics

    def run(self: Any, config: Any) -> Any:
        """A function gets its values on its own thread, which a SQLite connection needs."""
        labels: dict[int, Any] = {}
        plainly = functools.partial(type(self).get_auto_filled_metrics, self)
        self.get_auto_filled_metrics = lambda *a, **k: with_labels(plainly(*a, **k), labels)
        self.config = with_values(config, labels)
        return getattr(real, run_function)(self, self.config)

    def __init__(self: Any, config: Any = None, *args: Any, **kwargs: Any) -> None:
        self._closure_probe_labels = labels = {}  # type: ignore[var-annotated]
        real.__init__(self, with_values(config, labels) if is_early else config, *args, **kwargs)

    def setup(self: Any, config: Any) -> Any:
        """Tune gives this a deep copy, which costs nothing while the labels are still in it."""
        self.config = with_values(self.config, self._closure_probe_labels)
        return real.setup(self, with_values(config, {}))

    def reset(self: Any, new_config: Any, *args: Any, **kwargs: Any) -> Any:
        self._closure_probe_labels = labels = {}  # type: ignore[var-annotated]
        return real.reset(self, with_values(new_config, labels), *args, **kwargs)

    def get_auto_filled_metrics(self: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = real.get_auto_filled_metrics(self, *args, **kwargs)
        return with_labels(metrics, self._closure_probe_labels)

    def default_resource_request(cls: type, config: Any) -> Any:
        return real.default_resource_request(with_values(config, {}))

    methods = __init__, setup, reset, get_auto_filled_metrics
    members: dict[str, Any] = {method.__name__: method for method in methods}
    if ray_tune.is_plain_function_class(real):
        members = {run_function: run}
    if asks_for_resources:
        members["default_resource_request"] = classmethod(default_resource_request)
    members["__module__"] = real.__module__
    return type(real)(real.__name__, (real,), members)  # type: ignore[no-any-return]
