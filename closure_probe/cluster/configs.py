"""Move heavy values out of a `param_space`, and put them back into the results.

Tune copies a trial's config into each result and each of its files. So under `repair` it gets a
label in place of each value that is heavy, or that needs repairing. To Tune that is one more opaque
object, which its searchers and schedulers pass on as they would have passed the value.

Values that share objects move together, light ones too. `shared_parts` keeps what they share.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from closure_probe.advice.submissions import HEAVY_CONFIG_BYTES
from closure_probe.capture.objects.wrappers import carrier
from closure_probe.capture.sizing.counter import pickled_size
from closure_probe.capture.sizing.reductions import as_its_attributes
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster import shared_parts
from closure_probe.cluster.payloads import Payload, packed, skeleton_of
from closure_probe.cluster.search_spaces import is_plain, rewritten
from closure_probe.cluster.shared_parts import Objects, Owners, Parts
from closure_probe.compat import ray_core, ray_tune
from closure_probe.guards.decision import Offload, Pack, decide, pass_unmoved
from closure_probe.guards.session import SESSION
from closure_probe.paths import Path
from closure_probe.routes import CONFIG_VALUE
from closure_probe.sizes import format_size
from closure_probe.worker.labels import MovedByClosureProbe, labels_in, labels_replaced


def may_move_values(trainable: Any) -> bool:
    """Whether the settings in force move values out of the config of `trainable`."""
    terms = SESSION.terms_for(trainable)
    settings = terms.settings if terms and not ray_core.is_client() else None
    is_wanted = bool(settings and settings.repair and settings.on_oversize == "offload")
    return is_wanted and not ray_tune.PACKING.why_lost()


class MovedValues:
    """The values that were moved out of one run's config. An instance is true if there are any."""

    def __init__(self, until_done: contextlib.ExitStack) -> None:
        self._until_done = until_done
        self._values: dict[str, Any] = {}
        self.tickets: dict[str, bytes] = {}
        self._labels: dict[int, Any] = {}  # by the `id` of each value
        self._groups: list[tuple[list[str], Objects]] = []
        """The paths of values that moved together, and what they hold. Only samplers need this."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def out_of(self, config: dict[Any, Any], trainable: Any) -> dict[Any, Any]:
        """A copy of `config` with labels in it, or `config` itself if nothing moves."""
        found: dict[int, tuple[str, Any]] = {}
        samplers: list[Any] = []
        rewritten(
            config,
            lambda path, value: found.setdefault(id(value), (str(path), value)),
            lambda path, sampler: samplers.append(sampler),
        )
        values, could_share = dict(found.values()), len(found) > 1 or bool(samplers)
        held = shared_parts.objects_in_each(values if could_share else {})
        owners = shared_parts.owners_of_shared(held)
        for group in shared_parts.connected(values, set(owners.values())):
            objects = {key: obj for path in group for key, obj in held.get(path, {}).items()}
            parts = Parts({key: obj for key, obj in objects.items() if key in owners}, owners)
            if self._move({path: values[path] for path in group}, parts, trainable) and samplers:
                self._groups.append((group, objects))
        if not self:
            return config
        light: dict[Any, Any] = rewritten(
            config, lambda _, value: self._labels.get(id(value), value), self._sampler
        )
        return light

    def put_back(self, trials: Iterable[Any]) -> None:
        """Replace the labels in finished trials with their values, for the user to read."""
        for trial in trials:
            trial.config = self._with_values(trial.config)
            if "config" in (result := trial.last_result):
                result["config"] = self._with_values(result["config"])

    def _with_values(self, config: Any) -> Any:
        def value_of(label: Any) -> Any:
            return getattr(label, "carried", self._values).get(label.closure_probe_path, label)

        return labels_replaced(config, value_of)

    def _sampler(self, path: Path, sample: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the function of a `sample_from`, so that it sees values and not labels."""

        def sampler(*spec: Any) -> Any:
            result = sample(*map(self._with_values, spec))
            if is_plain(result) or id(result) in self._labels:
                return self._labels.get(id(result), result)
            return self._with_what_it_shares(str(path), result, spec)

        return sampler

    def _with_what_it_shares(self, path: str, result: Any, spec: Any) -> Any:
        """`result`, or a label that carries it together with the moved values that it refers to.

        Ray then pickles all of those with the config, so an optimizer that was made for a moved
        model still has that model's weights.
        """
        present = {label.closure_probe_path for label in labels_in(spec)}
        objects = shared_parts.objects_in(result)
        tied = (group for group, held in self._groups if shared_parts.share_anything(objects, held))
        if not (paths := present.intersection(tie for group in tied for tie in group)):
            return result
        label: Any = MovedByClosureProbe(path, type(result).__name__)
        label.carried = {path: result, **{tie: self._values[tie] for tie in paths}}
        return label

    def _move(self, values: dict[str, Any], parts: Parts, trainable: Any) -> bool:
        """Pack a group of values and give each a label, or return False if they are to stay."""
        first_pass = _first_pass_for(values, trainable)
        decision = decide(carrier(values), CONFIG_VALUE, owner=trainable, first_pass=first_pass)
        if not isinstance(decision, Pack):
            return False
        report, payloads, tickets = decision.report, list[Payload](), {}
        try:
            for path, value in values.items():
                its_own = _referring(decision, parts, frozenset([path]))
                tickets[path] = self._ticket(carrier({path: value}), its_own, payloads)
            for owners, part in parts.complete_ones():
                its_own = _referring(decision, parts, owners)
                tickets[shared_parts.name_of_part(owners)] = self._ticket(part, its_own, payloads)
        except Exception as error:
            pass_unmoved(error, decision)
            return False
        finally:
            first_pass.forget()
        Payload.announce(*payloads)
        self.tickets.update(tickets)
        self._values.update(values)
        for path, value in values.items():
            size = report[path].bytes if len(values) > 1 and path in report else report.total_bytes
            what = f"{type(value).__name__}, {format_size(size)}"
            self._labels[id(value)] = MovedByClosureProbe(path, what)
        return True

    def _ticket(self, obj: Any, decision: Pack, payloads: list[Payload]) -> bytes:
        if isinstance(decision, Offload):
            ray_tune.auto_init()
        payloads.append(self._until_done.enter_context(Payload(decision)))
        return payloads[-1].put(packed(skeleton_of(obj, decision), decision))


def _first_pass_for(values: dict[str, Any], trainable: Any) -> FirstPass:
    """An open one only for values that are going to move, as far as their attributes show."""
    terms, size = SESSION.terms_for(trainable), pickled_size(carrier(values))
    may_leave = terms and terms.settings and terms.settings.leave
    may_move = size is None or size >= HEAVY_CONFIG_BYTES or may_leave
    return FirstPass() if may_move else FirstPass.closed(as_its_attributes)


def _referring(decision: Pack, parts: Parts, inside: Owners) -> Pack:
    """The decision for one value or part, whose pickle only refers to what more values share."""
    plan = copy.copy(decision.examination.plan)
    plan.twins = plan.twins | parts.references_from(inside)
    return dataclasses.replace(decision, examination=decision.examination._replace(plan=plan))
