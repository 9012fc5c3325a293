"""What a heavy constant in `param_space` costs one trial, on plain Ray and under `repair`."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from harness import MIB, in_new_process, table, verdict
from ray import tune

import closure_probe as cp

HEAVY_MIB, RUNS = 110, 5


def one_trial(mib, guard):
    """The seconds that a run takes, and the bytes that it leaves in files."""
    config = {"table": np.arange(mib * MIB // 8 + 1)}
    with tempfile.TemporaryDirectory() as folder, guard():
        start = time.perf_counter()
        tune.run(lambda c: {"last": c["table"][-1]}, config=config, storage_path=folder, verbose=0)
        seconds = time.perf_counter() - start
        return seconds, sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file())


def costs():
    ray.init(num_cpus=2, include_dashboard=False)
    light, repaired = (0, contextlib.nullcontext), (HEAVY_MIB, lambda: cp.guard(repair=True))
    one_trial(*light)
    pairs = [(one_trial(*light), one_trial(*repaired)) for _ in range(RUNS)]
    base, ours = (statistics.median(s for s, _ in runs) for runs in zip(*pairs, strict=True))
    plain, plain_bytes = one_trial(HEAVY_MIB, contextlib.nullcontext)
    return plain - base, plain_bytes, ours - base, pairs[0][1][1]


def run():
    plain, plain_bytes, ours, our_bytes = in_new_process(costs)
    target = verdict("Under 0.1 and 1 MB", ours < plain / 10 and our_bytes < 10**6)
    rows = [
        ["Plain Ray", f"{plain:.1f} s", 1, f"{plain_bytes / MIB:.0f} MiB", ""],
        [
            "`repair=True`",
            f"{ours:.1f} s",
            f"{ours / plain:.2f}",
            f"{our_bytes // 1000} kB",
            target,
        ],
    ]
    return {"configs": table(["", "Added time", "Ratio", "Files", "Target"], rows)}
