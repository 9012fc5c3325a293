"""Measuring, packing and tracing on a GPU, each beside its peer. `make cuda` runs this."""

import sys

import torch
from harness import MIB, seconds, table
from ray import cloudpickle
from steps import MODELS, profiled, traced

import closure_probe as cp
from closure_probe.transport.packer import pack


def cost(work):
    """Seconds, and the most device memory that it adds."""
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    duration = seconds(lambda: (work(), torch.cuda.synchronize()))
    return duration, torch.cuda.max_memory_allocated() - start


def compared(subject, ways):
    costs = {name: cost(work) for name, work in ways.items()}
    baseline = next(iter(costs.values()))[0]
    return [
        [subject, name, f"{duration:.3f} s", f"{duration / baseline:.3g}", f"{added / MIB:.0f} MiB"]
        for name, (duration, added) in costs.items()
    ]


def run():
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch sees none. Try: make clean cuda TORCH=torch")
    tensors = [torch.ones(MIB, device="cuda") for _ in range(256)]
    ways = {"dumps": cloudpickle.dumps, "measure": cp.measure, "pack": pack}
    rows = compared("1 GiB", {name: lambda way=way: way(tensors) for name, way in ways.items()})
    for model, make in MODELS.items():
        with torch.device("cuda"):
            step = make()
        step()
        ways = {"untraced": lambda step: step(), "trace_memory": traced, "profiler": profiled}
        rows += compared(
            model, {n: lambda way=way, step=step: way(step) for n, way in ways.items()}
        )
    device = torch.cuda.get_device_name()
    figures = table([f"On {device}", "Way", "Time", "Ratio", "Extra device memory"], rows)
    if device == "simulated":  # its times are no GPU's, and stay out of the manual
        print(figures)
        return {}
    return {"gpu": figures}
