"""`share=True` beside plain Ray, as it comes and with its zero-copy flag, each on a new cluster."""

import collections
import contextlib
import statistics
import tempfile
import time

import ray
import torch
from harness import MIB, private_bytes, table, verdict
from offloading import on_new_cluster, submit
from ray import tune

import closure_probe as cp

WAYS = {"share": "`share=True`", "hand": "Plain Ray", "flag": "With the flag"}
WORKS = {
    "parameters": ("`with_parameters`, 256 tensors", 0.02, 0.3),
    "loop": ("Captured by a Train loop", 0.02, 0.3),
    "small": ("`with_parameters`, tensors of 12 KiB", 0.1, 1),
}
"""Each with its targets: the most private memory, and the most of plain Ray's added time."""
REPEATS = 3


def train_with(way, tensors):
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer

    data = [] if way == "empty" else tensors
    with tempfile.TemporaryDirectory() as folder:

        def loop():
            assert sum(float(tensor.sum()) for tensor in data) == sum(map(torch.numel, data))
            with open(f"{folder}/result", "w") as file:
                print(time.time(), private_bytes(), file=file)

        start = time.time()
        with cp.guard(share=True) if way == "share" else contextlib.nullcontext():
            TorchTrainer(loop, run_config=RunConfig(storage_path=folder)).fit()
        with open(f"{folder}/result") as file:
            at, private = map(float, file.read().split())
    return at - start, private


def one_run(way, work):
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=1500 * MIB)
    floats = 3 * 1024 if work == "small" else MIB
    tensors = [torch.ones(floats) for _ in range(2**28 // floats * (way != "empty"))]
    if work == "loop":
        return train_with(way, tensors)
    tune.run(lambda config: 0, verbose=0)  # Tune's first run imports a good deal
    return submit(way, "tune.run", tensors, 1)


def compare(work):
    """By way, the median time and private memory above those of a run without data."""
    runs = collections.defaultdict(list)
    for way in ["empty", *WAYS] * (1 if work == "small" else REPEATS):
        runs[way].append(on_new_cluster(one_run, way, work))
    medians = {
        way: [*map(statistics.median, zip(*each, strict=True))] for way, each in runs.items()
    }
    seconds, private = medians["empty"]
    return {w: (medians[w][0] - seconds, max(medians[w][1] - private, 0) / 2**30) for w in WAYS}


def run():
    rows = []
    for work, (title, most_private, most_time) in WORKS.items():
        seconds, private = zip(*compare(work).values(), strict=True)
        in_memory = verdict(f"Under {most_private:.0%}", private[0] < most_private)
        in_time = verdict(f"Under {most_time} of plain Ray", seconds[0] < seconds[1] * most_time)
        rows.append([title, "Private memory", *(f"{each:.1%}" for each in private), in_memory])
        rows.append([title, "Added time", *(f"{each:.1f} s" for each in seconds), in_time])
    return {"sharing": table(["1 GiB of tensors", "Figure", *WAYS.values(), "Target"], rows)}
