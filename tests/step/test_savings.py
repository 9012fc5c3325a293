"""Generated programs. Each fix that a trace offers is applied, and has to save what it promised."""

import contextlib
import dataclasses
import functools
import gc
import os
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import closure_probe as cp
from closure_probe.step.analysis import still_needed

OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.01),
    "momentum": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1),
    "Adam": torch.optim.Adam,
    "amsgrad": functools.partial(torch.optim.AdamW, amsgrad=True),
    "RMSprop": functools.partial(torch.optim.RMSprop, centered=True, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
}
ACTIVATIONS = [nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@dataclasses.dataclass
class Program:
    device: str
    kind: str
    width: int
    depth: int
    rows: int
    activation: type
    has_norm: bool
    optimizer: str
    options: dict
    calls: int = 1
    """How often the model is applied to its own result, as in a decoder."""
    autocast: dict | None = None
    is_training: bool = True
    classes: int = 0
    """If there are any, it ends in an output layer and a cross entropy."""
    dtype: torch.dtype = torch.float32
    parts: int = 1
    segments: int | None = None
    """How to checkpoint: in so many segments, or with 0 each layer."""

    @classmethod
    def drawn(cls, seed, device):
        draw = random.Random(seed)
        width, rows, calls = draw.choice(
            [(64, 2048, 1), (64, 2048, 1), (128, 768, 1), (384, 8, 1), (256, 8, 6)]
        )
        return cls(
            device,
            draw.choice(
                ["flat", "blocks", "residual", "convolution", "attention"][: 5 if rows > 8 else 3]
            ),
            *(width, draw.choice([4, 8]), rows, draw.choice(ACTIVATIONS), draw.random() < 0.5),
            draw.choice(list(OPTIMIZERS)),
            {"foreach": draw.choice([None, True])},
            calls,
            draw.choice([None, None, None, {"cache_enabled": True}, {"cache_enabled": False}]),
            draw.random() < 0.85,
            draw.choice([0, 0, 300, 900]) if rows > 8 else 0,
        )

    def layers(self):
        width = self.width
        if self.kind == "attention":
            return [
                nn.TransformerEncoderLayer(
                    width, 2, 2 * width, 0, batch_first=True, norm_first=self.has_norm
                )
            ]
        if self.kind == "convolution":
            parts = nn.Conv1d(width, width, 1), nn.GroupNorm(2, width), self.activation()
        else:
            parts = nn.Linear(width, width), nn.LayerNorm(width), self.activation()
        parts = parts if self.has_norm else parts[::2]
        if self.kind == "residual":
            return [Residual(*parts, nn.Linear(width, width))]
        return parts if self.kind == "flat" else [nn.Sequential(*parts)]

    def forward(self, model, x):
        if self.segments:
            return checkpoint_sequential(model, self.segments, x, use_reentrant=False)
        if self.segments is None:
            return model(x)
        return functools.reduce(lambda x, f: checkpoint(f, x, use_reentrant=False), model, x)

    def run(self):
        shapes = {
            "convolution": (self.rows // 16, self.width, 16),
            "attention": (self.rows // 16, 16, self.width),
        }
        model = nn.Sequential(*(layer for _ in range(self.depth) for layer in self.layers()))
        head = self.classes and nn.Linear(self.width, self.classes)
        inputs = torch.rand(shapes.get(self.kind, (self.rows, self.width)))
        optimizer = self.is_training and OPTIMIZERS[self.optimizer](
            model.parameters(), **self.options
        )
        for _ in range(2):
            for x in inputs.chunk(self.parts):
                with self.precision(), torch.set_grad_enabled(self.is_training):
                    for _ in range(self.calls):
                        x = self.forward(model, x)
                    if head:
                        x = x.reshape(-1, self.width)
                        x = nn.functional.cross_entropy(head(x), torch.zeros(len(x), dtype=int))
                    x = x.mean()
                if optimizer:
                    x.backward()
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()

    def precision(self):
        if self.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device, torch.bfloat16, **self.autocast)

    def traced(self):
        if self.device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        torch.set_default_dtype(self.dtype)
        try:
            with cp.trace_memory() as trace:
                self.run()
        finally:
            torch.set_default_dtype(torch.float32)
        return trace

    def fixes(self, finding):
        """This program with each change that `finding` offers."""
        fix, number = finding.fix, re.search(r"(?:in|Sequential,) (\d+)", finding.fix)
        if "foreach=False" in fix:
            yield {"options": {"foreach": False}}
        if "fused=True" in fix:
            yield {"options": {"fused": True}}
        if cache := re.search(r"cache_enabled=(\w+)", fix):
            yield {"autocast": {"cache_enabled": cache[1] == "True"}}
        elif "torch.autocast" in fix:
            yield {"autocast": {}}
        if "set_default_dtype" in fix:
            yield {"dtype": torch.bfloat16}
        if "Split each batch" in fix:
            yield {"parts": int(number[1])}
        if "checkpoint" in fix:
            yield {"segments": int(number[1]) if number else 0}
        if "plain SGD" in fix:
            yield {"optimizer": "SGD"}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(n, marks=[pytest.mark.slow] * (n > 1))
        for n in range(int(os.getenv("SEEDS", "6")))
    ],
)
def test_each_fix_saves_what_it_promised(seed, device):
    program = Program.drawn(seed, device)
    trace = program.traced()
    for finding in trace.findings:
        changes = list(program.fixes(finding))
        assert changes, f"{program} {finding}"
        for change in changes:
            saved = trace.peak_bytes - dataclasses.replace(program, **change).traced().peak_bytes
            said = f"{program} {change}: {finding.saves_bytes}, {saved} of {trace.peak_bytes}"
            assert saved >= 0, said
            assert abs(finding.saves_bytes - saved) <= trace.peak_bytes / 5, said


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Adagrad"])
def test_what_an_optimizer_has_yet_to_allocate(name, foreach):
    weights = [torch.ones(300, 300, requires_grad=True) for _ in range(7)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer, random_state = OPTIMIZERS[name](weights, foreach=foreach), torch.get_rng_state()
    needed = still_needed.by_device([optimizer], [])["cpu"]
    assert (dict(optimizer.state), torch.get_rng_state().equal(random_state)) == ({}, True)
    with cp.trace_memory() as trace:
        optimizer.step(), optimizer.step()
    assert needed.state + needed.scratch == pytest.approx(trace.peak_bytes, rel=0.01, abs=100)


@pytest.mark.cuda
def test_the_workspace_of_cublas_is_no_activation_and_no_gradient(simulated):
    workspaces, kernels = [], torch.library.Library("aten", "IMPL")

    def product(a, b):
        workspace = torch.empty(2**25, dtype=torch.uint8, device="cuda")
        workspaces.append(torch.utils.dlpack.to_dlpack(workspace))  # no variable shows it
        return (a.cpu() @ b.cpu()).cuda()

    weight = torch.ones(8, 8, device="cuda", requires_grad=True)
    kernels.impl("mm", product, "CUDA")
    with cp.trace_memory() as trace:
        (torch.ones(8, 8, device="cuda") @ weight).sum().backward()
    kernels._destroy()
    workspaces.clear()
    assert trace.parts["other"] >= 2 * 2**25
