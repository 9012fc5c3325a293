"""`trace_memory` beside torch.profiler and MemTracker, and `predict_memory` beside a real run."""

import itertools
import statistics

import step_faults
import torch
from harness import MIB, seconds, table, verdict
from resnet import resnet18
from torch import nn
from torch.distributed._tools.mem_tracker import MemTracker

import closure_probe as cp


def training(model, inputs):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resnet(batch):
    return training(resnet18(), torch.randn(batch, 3, 64, 64))


def transformer(length, batch=8):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return training(nn.TransformerEncoder(layer, 4), torch.randn(batch, length, 256))


FAULTS = {
    "Temporaries in a loss": (step_faults.temporaries, "loss = -("),
    "Indexing through a mask": (step_faults.mask_indexing, "x[x > 1]"),
    "Retained graphs": (step_faults.retained_graph, "state = rnn("),
}
MODELS = {"ResNet-18": lambda: resnet(32), "Transformer": lambda: transformer(128)}
PREDICTIONS = {
    **{name: (make, 256) for name, (make, _) in FAULTS.items()},
    "ResNet-18, by batch": (resnet, 1024),
    "Transformer, by length": (lambda length: transformer(length, 2), 2048),
}


def traced(step):
    with cp.trace_memory() as trace:
        step()
    str(trace)
    return trace


def profiled(step):
    with torch.profiler.profile(profile_memory=True, with_stack=True) as profiler:
        step()
    profiler.key_averages(group_by_stack_n=5).table(sort_by="self_cpu_memory_usage")
    return profiler


def allocators_peak(step):
    events = sorted(profiled(step).profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def mem_trackers_peak(step):
    with MemTracker() as tracker:
        step()
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def accuracy(name, make, culprit=None):
    make()()  # torch's profiler can read freed names if the step imports a module
    exact, trace = allocators_peak(make()), traced(make())
    try:
        peer = f"{mem_trackers_peak(make()) / exact - 1:+.1%}"
    except NotImplementedError:  # it refuses a module that runs twice
        peer = "refuses"
    is_blamed = culprit is None or trace.lines[0].source.startswith(culprit)
    error = trace.peak_bytes / exact - 1
    blame = "" if culprit is None else "right" if is_blamed else "wrong"
    target = verdict("Within 1%", abs(error) < 0.01 and is_blamed)
    return [name, f"{exact / MIB:.1f} MiB", f"{error:+.1%}", blame, peer, target]


def slowdown(name, make):
    step = make()
    ways = [step, lambda: traced(step), lambda: profiled(step)]
    rounds = [[seconds(way, repeats=1) for way in ways] for _ in range(9)]
    plain, ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    target = verdict("At most 1.3, and less", ours <= plain * 1.3 and ours < theirs)
    return [name, f"{plain:.2f} s", f"{ours / plain:.2f}", f"{theirs / plain:.2f}", target]


def prediction(name, make, size):
    predicted, real = cp.predict_memory(make, size), traced(make(size)).peak_bytes
    error, runs = predicted.peak_bytes / real - 1, list(predicted.measured)
    target = verdict("Within 5%, reliable", abs(error) < 0.05 and predicted.reliable)
    return [
        name,
        f"{runs[0]} to {runs[-1]}",
        size,
        f"{real / MIB:,.0f} MiB",
        f"{error:+.1%}",
        target,
    ]


def run():
    peaks = [accuracy(n, lambda make=make: make(8), line) for n, (make, line) in FAULTS.items()]
    peaks += (accuracy(*model) for model in MODELS.items())
    return {
        "step-peaks": table(
            ["Step", "Allocator's peak", "`trace_memory`", "First line", "MemTracker", "Target"],
            peaks,
        ),
        "step-speed": table(
            ["Step", "Untraced", "`trace_memory`", "torch.profiler", "Target"],
            [slowdown(*model) for model in MODELS.items()],
        ),
        "predictions": table(
            ["Step", "Sizes run", "Size", "Real peak", "Error", "Target"],
            [prediction(name, *case) for name, case in PREDICTIONS.items()],
        ),
    }
