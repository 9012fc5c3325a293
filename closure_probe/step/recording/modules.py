"""Give each torch module that runs a path, and inspect each model once for mistakes."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any

from closure_probe import paths
from closure_probe.advice import models
from closure_probe.capture.objects.members import registered_path
from closure_probe.compat import torch_calls, torch_tensors
from closure_probe.compat.names import is_a
from closure_probe.paths import Path
from closure_probe.tree import Finding

_SWITCHES = ("gradient_checkpointing", "grad_checkpointing", "use_checkpoint")


@dataclass
class ModelFacts:
    """What inspecting the models that ran has shown."""

    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    vocabularies: set[int] = field(default_factory=set)
    """The `num_embeddings` of each embedding layer."""
    hooked: set[Path] = field(default_factory=set)
    """The modules that have a forward hook."""
    checkpointing: dict[Path, bool] = field(default_factory=dict)
    """The modules that have a switch for checkpointing on, and whether each was training."""
    layer_counts: collections.Counter[str] = field(default_factory=collections.Counter)
    """By the name of each whole model, how many of its modules have no submodules."""
    weight_shapes: dict[tuple[int, ...], bool] = field(default_factory=dict)
    """The sides of each weight, in rising order, and whether it is trained."""
    can_fuse: bool = False
    """Whether the latest optimizer to step takes `fused=True`."""

    def update(self, other: ModelFacts) -> None:
        self.findings |= other.findings
        self.vocabularies |= other.vocabularies
        self.hooked |= other.hooked
        self.checkpointing |= other.checkpointing
        self.layer_counts |= other.layer_counts
        self.weight_shapes |= other.weight_shapes
        self.can_fuse |= other.can_fuse


class ModuleNames:
    """The path of each module that has run.

    It holds no module: that would keep its memory, and so change the peak.
    """

    def __init__(self) -> None:
        self.facts = ModelFacts()
        self._names: dict[int, tuple[weakref.ref[Any], Path]] = {}

    @property
    def alive(self) -> list[Any]:
        modules = (reference() for reference, _ in list(self._names.values()))
        return [module for module in modules if module is not None]

    def name_of(self, module: Any, caller: Path | None) -> Path:
        """The path of `module`.

        `caller` is the name of the module that is calling it, if one is.
        """
        if id(module) not in self._names:
            own = type(module).__name__
            self._learn(
                module, caller / paths.expression(f":{own}") if caller else paths.variable(own)
            )
        return self._names[id(module)][1]

    def _learn(self, model: Any, name: Path) -> None:
        """Name `model` and all modules below it, registered or not, and collect their facts."""
        known = {id(module) for module in torch_tensors.submodules(model)}
        pending = [(model, name)]
        if not name.steps:  # another model of its class may have had that name
            self.facts.layer_counts[name.root] = 0
        for module, path in pending:
            if id(module) in self._names:
                continue
            self._remember(module, path)
            registered, others = torch_tensors.module_contents(module)
            children = ((key, child) for key, child in registered.items() if id(child) in known)
            pending += [(child, path / registered_path(module, key)) for key, child in children]
            with torch_calls.unobserved():
                for weight in filter(torch_calls.has_storage, registered.values()):
                    self.facts.weight_shapes[tuple(sorted(weight.shape))] = weight.requires_grad
            if is_a(module, "torch.nn.Embedding"):
                self.facts.vocabularies.add(others.get("num_embeddings", 0))
            if torch_tensors.has_forward_hook(module):
                self.facts.hooked.add(path)
            if any(others.get(switch) is True for switch in _SWITCHES):
                self.facts.checkpointing[path] = others.get("training", True)
            self.facts.layer_counts[path.root] += not torch_tensors.registered(module, "modules")
            found = [models.scattered_weights(module, path)]
            for key, value in others.items():
                missed = models.unregistered_in(value, known)
                holder = path / paths.attribute(key)
                pending += ((stray, holder / paths.item(n)) for n, stray in enumerate(missed))
                found.append(models.unregistered_finding(holder, value, missed))
            self.facts.findings.update({(f.code, f.path): f for f in found if f})

    def _remember(self, module: Any, path: Path) -> None:
        key, names = id(module), self._names
        names[key] = weakref.ref(module, lambda _: names.pop(key, None)), path
