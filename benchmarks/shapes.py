"""`str(measure(x))` beside `dumps` on ordinary data, of about 1 MB and 10 MB in each shape."""

import collections
import dataclasses
import datetime
import json
import random
import statistics
import time
import tracemalloc

import numpy as np
import pandas as pd
import ray
from harness import MIB, in_new_process, seconds, table, verdict

import closure_probe as cp

SCALES = (1, 10)
FIXED_SECONDS = 0.05
choices = random.Random(1).choices

Pixel = collections.namedtuple("Pixel", "x y label")


@dataclasses.dataclass
class Sample:
    number: int
    name: str


@dataclasses.dataclass
class Fork:
    left: object
    right: object


def terms(count):
    return [f"term{n}" for n in range(count)]


def sentences(count, length):
    lexicon = terms(20_000)
    return (choices(lexicon, k=length) for _ in range(count))


def orders(count):
    def order(n):
        lines = [{"sku": f"sku{n}-{i}", "unit": "kg", "price": [i, i / 4]} for i in range(20)]
        return {"order": n, "lines": lines}

    return json.loads(json.dumps([*map(order, range(count))]))


def settings(count):
    def section(name):
        return {f"key{n}": f"{name}.{n}" for n in range(40)}

    return {run: {n: section(f"{run}.{n}") for n in range(100)} for run in range(count)}


def cross_validation(count):
    files = [(f"scan{n}.png", n % 7) for n in range(count)]
    held_out = [files[k::5] for k in range(5)]
    return [([f for other in held_out if other is not own for f in other], own) for own in held_out]


def lookups(count):
    words = terms(count)
    ranks = dict(zip(words, range(count), strict=True))
    return words, ranks, dict(enumerate(words)), {*words}, collections.Counter(words), words[::-1]


def tree(leaves):
    return Fork(tree(leaves // 2), tree(leaves - leaves // 2)) if leaves > 1 else 0.5


def with_needle(count):
    data = orders(count)
    data[count * 3 // 4]["lines"][7]["image"] = bytes(MIB)
    return data


def each(make, count):
    return lambda scale: [make(n) for n in range(count * scale)]


SHAPES = {
    "Tuples": each(lambda n: (n, n / 3, f"row{n}"), 50_000),
    "Token ids": each(lambda n: choices(range(30_000), k=256), 1500),
    "Word lists": lambda scale: [*sentences(1000 * scale, 200)],
    "JSON records": lambda scale: orders(1000 * scale),
    "Nested dicts": lambda scale: settings(12 * scale),
    "Dates": each(lambda n: datetime.datetime.fromordinal(n + 1), 30_000),
    "NumPy scalars": each(np.int64, 30_000),
    "Named tuples": each(lambda n: Pixel(n, n / 2, f"p{n}"), 30_000),
    "Instances": each(lambda n: Sample(n, f"s{n}"), 30_000),
    "Small arrays": each(lambda n: np.ones(4), 12_000),
    "Counters": lambda scale: [*map(collections.Counter, sentences(10_000 * scale, 5))],
    "Five folds of one list": lambda scale: cross_validation(25_000 * scale),
    "Six views of a vocabulary": lambda scale: lookups(20_000 * scale),
    "A wide frame": lambda scale: pd.DataFrame(np.ones((40, 2500 * scale), "f4")),
    "Small frames": each(lambda n: pd.DataFrame(np.ones((5, 50))), 125),
    "A tree of instances": lambda scale: tree(30_000 * scale),
    "Records that hide 1 MiB": lambda scale: with_needle(1000 * scale),
}


def measure(data):
    return str(cp.measure(data))


def peak_bytes(work, data):
    tracemalloc.start()
    work(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def costs(shape):
    """For each scale: the seconds of `dumps` and of `measure`, and then their peaks."""
    measure([1])
    tools, rows = (ray.cloudpickle.dumps, measure), []
    for scale in SCALES:
        data = SHAPES[shape](scale)
        times = [seconds(lambda work=work, data=data: work(data)) for work in tools]
        rows.append([*times, *(peak_bytes(work, data) for work in tools)])
    return rows


def reference_seconds():
    """For a trainable that holds 50 references, and one that holds 400, beside captured arrays."""
    ray.init(num_cpus=1, include_dashboard=False)
    times = []
    for count in (50, 400):
        arrays = [np.full(2**14, n) for n in range(count)]
        held = arrays, [ray.put(array + 0.5) for array in arrays]
        time.sleep(1)
        times.append(seconds(lambda held=held: measure(held)))
    return times


def run():
    rows, ratios, memory_holds = [], collections.defaultdict(list), True
    for shape in SHAPES:
        cells = []
        for scale, (theirs, ours, their_peak, our_peak) in zip(
            SCALES, in_new_process(costs, shape), strict=True
        ):
            ratios[scale].append(max(ours - FIXED_SECONDS, 0) / theirs)
            memory_holds &= our_peak <= 2 * their_peak + 10 * MIB
            cells.append(f"{ours * 1000:,.0f} / {theirs * 1000:,.0f} ms")
            cells.append(f"{our_peak / MIB:.0f} / {their_peak / MIB:.0f} MiB")
        rows.append([shape, *cells])
    worst = max(max(each) for each in ratios.values())
    median = max(statistics.median(each) for each in ratios.values())
    few, many = in_new_process(reference_seconds)
    print(verdict("Memory at most twice that of `dumps`, plus 10 MiB", memory_holds))
    summary = [
        ["The slowest shape", f"50 ms + {worst:.1f} times `dumps`", verdict("4", worst <= 4)],
        ["The median shape", f"50 ms + {median:.1f} times `dumps`", verdict("2", median <= 2)],
        [
            "400 captured references, against 50",
            f"{many / few:.1f} times as long",
            verdict("Linear", many / few <= 10),
        ],
    ]
    header = ["Shape", "Time, 1 MB", "Memory, 1 MB", "Time, 10 MB", "Memory, 10 MB"]
    return {
        "shapes-summary": table(["Figure", "Result", "Target"], summary),
        "shapes": table(header, rows),
    }
