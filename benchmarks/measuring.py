"""What `measure` costs, and how far its peers are from the pickle's real length."""

import contextlib
import functools
import io
import statistics
import time
import tracemalloc

import ray
import torch
from harness import MIB, extra_peak, in_new_process, seconds, table, verdict
from pympler.asizeof import asizeof
from ray import tune
from ray.util import inspect_serializability

import closure_probe as cp


class Holder:
    def __init__(self, data, shared=0.0):
        self.data = data
        self.recent = data[: int(len(data) * shared)]  # as two loaders share a dataset

    def train(self, config):
        return self.data, self.recent


class Record:
    def __init__(self, number):
        self.number, self.tags = number, [str(number)]


ITEMS = {"dicts": lambda n: {"id": n, "name": str(n)}, "instances": Record}
PAYLOADS = {
    "1 GiB of tensors, a quarter held twice": lambda: Holder(
        [torch.ones(MIB) for _ in range(256)], 0.25
    ),
    "500,000 small dicts": lambda: Holder([*map(ITEMS["dicts"], range(500_000))]),
    "The same, a quarter held twice": lambda: Holder([*map(ITEMS["dicts"], range(500_000))], 0.25),
    "200,000 small instances": lambda: Holder([*map(Record, range(200_000))]),
}


def measure(holder):
    report = cp.measure(holder.train)
    str(report)
    return report.total_bytes


def inspect_it(holder):
    inspect_serializability(holder.train, print_file=io.StringIO())


TOOLS = {
    "`ray.cloudpickle.dumps`": lambda holder: len(ray.cloudpickle.dumps(holder.train)),
    "`str(measure(x))`": measure,
    "`inspect_serializability`": inspect_it,
    "`pympler.asizeof`": asizeof,
    "Pickle each attribute": lambda h: sum(len(ray.cloudpickle.dumps(v)) for v in vars(h).values()),
}


def one_tool(payload, tool):
    holder, work = PAYLOADS[payload](), TOOLS[tool]
    with extra_peak() as peak:
        size = work(holder)
    return size, seconds(lambda: work(holder), repeats=2), peak.bytes


def growth(item, count, tool):
    """By what factors time and memory grow with ten times the items."""
    costs = []
    for size in (count, count * 10):
        work = functools.partial(TOOLS[tool], Holder([*map(ITEMS[item], range(size))]))
        duration = seconds(work, repeats=5)
        tracemalloc.start()
        work()
        costs.append((duration, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    return [after / before for before, after in zip(*costs, strict=True)]


def guard_share():
    """Two whole runs differ by more than a guard costs, so time the guard's part by itself."""
    ray.init(num_cpus=2, include_dashboard=False)
    weights = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))

    def train(config):
        return {"score": weights(torch.ones(64)).sum().item() * config["rate"]}

    def submit(guard, **options):
        start = time.perf_counter()
        with guard(), contextlib.suppress(ValueError):
            tune.run(train, config={"rate": tune.uniform(0, 1)}, verbose=0, **options)
        return time.perf_counter() - start

    whole = statistics.median(submit(contextlib.nullcontext) for _ in range(3))
    # Tune refuses this mode at its start, which is just after the guard has done its work.
    early = [
        submit(cp.guard, mode="?") - submit(contextlib.nullcontext, mode="?") for _ in range(9)
    ]
    return statistics.median(early), whole


def run():
    rows, ratios = [], {}
    for payload in PAYLOADS:
        results = {tool: in_new_process(one_tool, payload, tool) for tool in TOOLS}
        exact, baseline, _ = results["`ray.cloudpickle.dumps`"]
        for tool, (size, duration, peak) in results.items():
            error = "gives no size" if size is None else f"{size / exact - 1:+.2%}"
            timing = f"{duration:.3f} s", f"{duration / baseline:.3g}"
            rows.append([payload, tool, *timing, f"{peak / MIB:,.0f} MiB", error])
        _, duration, peak = results["`str(measure(x))`"]
        ratios[payload] = duration / baseline, peak / exact
    peers = table(["Payload", "Tool", "Time", "Times `dumps`", "Extra memory", "Error"], rows)

    (tensors, memory), (dicts, _), *_ = ratios.values()
    added, whole = in_new_process(guard_share)
    rows = [
        [
            "Tensors, speed against `dumps`",
            f"{1 / tensors:.0f} times faster",
            verdict("10 or more", tensors <= 0.1),
        ],
        ["Tensors, extra memory", f"{memory:.2%}", verdict("Under 2%", memory < 0.02)],
        ["Dicts, time against `dumps`", f"{dicts:.1f} times", verdict("At most 4", dicts <= 4)],
        [
            "`guard` on a small one-trial run",
            f"{added * 1000:.0f} ms of {whole:.1f} s",
            verdict("Under 1%", added < whole / 100),
        ],
    ]
    for item, count in (("dicts", 50_000), ("instances", 20_000)):
        peer, factors = (in_new_process(growth, item, count, tool) for tool in list(TOOLS)[:2])
        result = "{:.1f} times the time and {:.1f} times the memory; for `dumps`, {:.1f} and {:.1f}"
        result = result.format(*factors, *peer)
        rows.append(
            [
                f"From {count:,} {item} to ten times as many",
                result,
                verdict("At most 12 times", max(factors) <= 12),
            ]
        )
    return {"measuring-peers": peers, "measuring": table(["Figure", "Result", "Target"], rows)}
