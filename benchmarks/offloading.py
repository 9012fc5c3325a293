"""`guard()` beside a hand-written `tune.with_parameters`, each on a cluster of its own.

The hand fix runs twice: as Ray comes, and with Ray's zero-copy flag for tensors.
"""

import collections
import contextlib
import statistics
import time

import numpy as np
import ray
import torch
from harness import MIB, ROOT, extra_peak, in_new_process, private_bytes, table, verdict
from ray import tune
from ray._private import internal_api

import closure_probe as cp
from closure_probe.transport.packer import pack

WAYS = {"guard": "`guard()`", "hand": "`with_parameters`", "flag": "The same, with the flag"}
FIGURES = {
    "trial": ("Private memory per trial", "{:.1%}"),
    "driver": ("Driver's extra peak", "{:.1%}"),
    "seconds": ("Time added before the first result", "{:.1f} s"),
}
SETTINGS = [("tune.run", 1024, 1), ("Tuner", 300, 4)]
REPEATS, STORINGS = 3, 5


class FirstResult(tune.Callback):
    at = None

    def on_trial_result(self, **info):
        self.at = self.at or time.perf_counter()


def submit(way, entry, tensors, trials):
    def read(config, data):
        total = sum(float(tensor.sum()) for tensor in data) + float(torch.ones(1))
        return {"total": total, "private": private_bytes()}

    first, start = FirstResult(), time.perf_counter()
    with cp.guard(share=way == "share") if way in ("guard", "share") else contextlib.nullcontext():
        if way in ("hand", "flag", "share"):
            trainable = tune.with_parameters(read, data=tensors)
        else:
            captured = tensors if way == "guard" else []
            trainable = lambda config: read(config, captured)  # noqa: E731
        trainable = tune.with_resources(trainable, {"cpu": 2 / trials})
        if entry == "tune.run":
            analysis = tune.run(trainable, num_samples=trials, callbacks=[first], verbose=0)
            results = [trial.last_result for trial in analysis.trials]
        else:
            configs = {
                "tune_config": tune.TuneConfig(num_samples=trials),
                "run_config": tune.RunConfig(callbacks=[first], verbose=0),
            }
            results = [result.metrics for result in tune.Tuner(trainable, **configs).fit()]
    expected = 1 + (0 if way == "empty" else sum(map(torch.numel, tensors)))
    assert [result["total"] for result in results] == [expected] * trials
    return first.at - start, max(result["private"] for result in results)


def start(mib, store_mib):
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=store_mib * MIB)
    tune.run(lambda config: 0, verbose=0)  # Tune's first run imports a good deal
    return [torch.ones(MIB) for _ in range(mib // 4)]


def one_run(way, entry, mib, trials):
    tensors = start(mib, mib + 200)
    with extra_peak() as peak:
        seconds, private = submit(way, entry, tensors, trials)
    return {"seconds": seconds, "trial": private, "driver": peak.bytes}


def ten_runs(way):
    """Their seconds in all, and the payloads that they leave in the store."""
    tensors = start(800, 8500)
    seconds = sum(submit(way, "tune.run", tensors, 1)[0] for _ in range(10))
    time.sleep(2)
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    used = internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used
    return seconds, used / MIB / 800


def storing_seconds():
    """Into a warm store: 1 GiB as one array, and as 256 tensors that are packed first."""
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=1500 * MIB)
    array, tensors = np.ones(2**30, "u1"), [torch.ones(MIB) for _ in range(256)]
    times = collections.defaultdict(list)
    for _ in range(2 * STORINGS):
        for name, make in (("array", lambda: array), ("tensors", lambda: pack(tensors))):
            start = time.perf_counter()
            ray.put(make())
            times[name].append(time.perf_counter() - start)
            time.sleep(0.5)  # until it is freed
    return [statistics.median(each[STORINGS:]) for each in times.values()]


def on_new_cluster(function, way, *args):
    flag = {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": str(int(way == "flag"))}
    return in_new_process(function, way, *args, env=flag)


def compare(entry, mib, trials):
    """By way, the medians above those of a trainable that only imports torch."""
    runs = collections.defaultdict(list)
    for way in ["empty", *WAYS] * REPEATS:
        runs[way].append(on_new_cluster(one_run, way, entry, mib, trials))

    def above_empty(way, key):
        own, empty = (statistics.median(run[key] for run in runs[w]) for w in (way, "empty"))
        return own - empty if key == "seconds" else max(own - empty, 0) / MIB / mib

    return {way: {key: above_empty(way, key) for key in FIGURES} for way in WAYS}


def run():
    results = {setting: compare(*setting) for setting in SETTINGS}
    tens = {way: on_new_cluster(ten_runs, way) for way in ["empty", *WAYS]}
    left, added = {w: tens[w][1] for w in WAYS}, {w: tens[w][0] - tens["empty"][0] for w in WAYS}
    array, tensors = in_new_process(storing_seconds)
    draw(results[SETTINGS[0]], left)

    rows = []
    for (entry, mib, trials), ways in results.items():
        setting = f"`{entry}`, {mib:,} MiB, {trials} at once"
        for key, (title, form) in FIGURES.items():
            rows.append([setting, title, *(form.format(ways[way][key]) for way in WAYS)])
    rows.append(
        ["Ten runs of 800 MiB", "Time added in all", *(f"{s:.1f} s" for s in added.values())]
    )
    rows.append(["Ten runs of 800 MiB", "Payloads left in the store", *map(round, left.values())])

    def worst(key, peer=None):
        return max(w["guard"][key] / (w[peer][key] if peer else 1) for w in results.values())

    for target, figure, bound in [
        ("Private memory per trial", worst("trial"), 0.05),
        ("Driver's extra peak", worst("driver"), 0.1),
        ("Time against the hand fix", worst("seconds", "hand"), 0.5),
        ("Time against the hand fix with the flag", worst("seconds", "flag"), 1),
        ("Ten runs' time against the flag", added["guard"] / added["flag"], 0.5),
        ("Payloads left", left["guard"], 0.01),
    ]:
        print(verdict(f"{target} is {figure:.3f}, and at most {bound}", figure <= bound))
    storing = [f"{tensors:.2f} s", f"{array:.2f} s", verdict("1.5 times", tensors <= 1.5 * array)]
    return {
        "offloading": table(["Run", "Figure", *WAYS.values()], rows),
        "storing": table(["256 tensors, packed", "One array", "Target"], [storing]),
    }


def draw(ways, left):
    import matplotlib.pyplot as plt

    panels = [(title, [ways[w][key] for w in WAYS], form) for key, (title, form) in FIGURES.items()]
    panels.append(("Payloads left after ten runs", [*left.values()], "{:.0f}"))
    labels = ["guard()", "with_parameters", "with the flag too"]
    plt.rcParams.update({"svg.hashsalt": "fixed", "svg.fonttype": "none"})
    figure, axes = plt.subplots(2, 2, figsize=(8, 3.6), layout="constrained")
    for axis, (title, values, form) in zip(axes.flat, panels, strict=True):
        bars = axis.barh(labels, values, color=["#1f77b4", "#b0b0b0", "#b0b0b0"])
        axis.bar_label(bars, map(form.format, values), padding=4)
        axis.set(xticks=[], xlim=(0, max(values) * 1.25))
        axis.invert_yaxis()
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("1 GiB of tensors, one trial. Less is better.", fontsize=10)
    figure.savefig(ROOT / "docs" / "offloading.svg", metadata={"Date": None, "Creator": None})
