"""What a guard adds to the first call of a task that captures ordinary data within its budget."""

import contextlib
import gc
import statistics
import time

import ray
from harness import in_new_process, seconds, table, verdict
from shapes import SHAPES

import closure_probe as cp

SCALES, ROUNDS = (1, 8), 3
FIXED_SECONDS = 0.02


def first_call_seconds(data, guard):
    task = ray.remote(num_cpus=2)(lambda: data)  # it never runs, so no worker competes with us
    gc.collect()
    with guard():
        start = time.perf_counter()
        pending = task.remote()
        duration = time.perf_counter() - start
    ray.cancel(pending)
    return duration


def costs(shape):
    """For each scale: the seconds of `dumps`, and those that a guard adds."""
    ray.init(num_cpus=1, include_dashboard=False)
    guards, rows = (contextlib.nullcontext, lambda: cp.guard("50MB")), []
    for scale in SCALES:
        data = SHAPES[shape](scale)
        rounds = [[first_call_seconds(data, guard) for guard in guards] for _ in range(ROUNDS)]
        plain, guarded = map(min, zip(*rounds, strict=True))
        rows.append([seconds(lambda data=data: ray.cloudpickle.dumps(data)), guarded - plain])
    return rows


def run():
    rows, ratios = [], []
    for shape in SHAPES:
        found = in_new_process(costs, shape)
        shares = [max(added - FIXED_SECONDS, 0) / dumps for dumps, added in found]
        cells = [f"{added * 1000:,.0f} / {dumps * 1000:,.0f} ms" for dumps, added in found]
        rows.append([shape, *cells, verdict("20 ms + half of `dumps`", max(shares) <= 0.5)])
        ratios.append(max(shares))
    summary = [
        [f"The {which} shape", f"20 ms + {ratio:.1f} times `dumps`", verdict("0.5", ratio <= 0.5)]
        for which, ratio in (("slowest", max(ratios)), ("median", statistics.median(ratios)))
    ]
    return {
        "submitting-summary": table(["Figure", "Time added", "Target"], summary),
        "submitting": table(["Shape", "1 MB", "8 MB", "Target"], rows),
    }
