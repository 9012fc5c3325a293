"""What a guard adds to each call of a task that is already exported."""

import contextlib
import statistics
import time

import numpy as np
import ray
from harness import in_new_process, table, verdict

import closure_probe as cp

CALLS, ROUNDS = 500, 60


def ratios():
    """Short rounds, in turn and in changing order, because the machine's speed drifts."""
    ray.init(num_cpus=1, include_dashboard=False)
    data, options = np.ones(2**21), {"rate": 0.1}
    small, large = ray.remote(lambda *args: 1), ray.remote(lambda *args: data is not None)
    with cp.guard():
        ray.get([small.remote(), large.remote()])

    def seconds(task, guard):
        with guard():
            start = time.perf_counter()
            ray.get([task.remote(n, options) for n in range(CALLS)])
            return time.perf_counter() - start

    ways = [(small, contextlib.nullcontext), (small, cp.guard), (large, cp.guard)]
    rounds = []
    for turn in range(ROUNDS):
        times = {way: seconds(*way) for way in ways[turn % 3 :] + ways[: turn % 3]}
        rounds.append([times[way] / times[ways[0]] for way in ways[1:]])
    return [statistics.median(column) - 1 for column in zip(*rounds, strict=True)]


def run():
    added = zip(("Within its budget", "Offloaded"), in_new_process(ratios), strict=True)
    rows = [[name, f"{share:+.1%}", verdict("Under 5%", share < 0.05)] for name, share in added]
    return {"tasks": table(["Task", "Time per call, against plain Ray", "Target"], rows)}
