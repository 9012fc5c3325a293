"""`guard()` beside a hand-written `tune.with_parameters`, each on a cluster of its own."""

import collections
import contextlib
import itertools
import statistics
import time

import psutil
import ray
import torch
from harness import MIB, ROOT, extra_peak, in_new_process, private_bytes, table, verdict
from ray import tune
from ray._private import internal_api

import closure_probe as cp

FIGURES = {
    "trial": ("Private memory per trial", "Under 5%", 0.05),
    "driver": ("Driver's extra peak", "Under 10%", 0.10),
    "seconds": ("Time to the first result", "Under 0.5 of the hand fix", 0.5),
}


class FirstResult(tune.Callback):
    at = None

    def on_trial_result(self, **info):
        self.at = self.at or time.perf_counter()


def submit(way, entry, tensors, trials):
    def read(config, data):
        total = sum(float(tensor.sum()) for tensor in data) + float(torch.ones(1))
        return {"total": total, "private": private_bytes()}

    first, start = FirstResult(), time.perf_counter()
    with cp.guard() if way == "guard" else contextlib.nullcontext():
        if way == "hand":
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


def left_after_ten_runs(way):
    tensors = start(300, 3300)
    for _ in range(10):
        submit(way, "tune.run", tensors, 1)
    time.sleep(2)
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used / MIB / 300


def compare(entry, trials):
    """By size and way, the medians above those of a trainable that only imports torch."""
    plan = [("empty", 0), ("guard", 300), ("hand", 300)] * 3 + [("guard", 3072)]
    if (2 + 2 * trials) * 3072 * MIB < psutil.virtual_memory().available:
        plan.append(("hand", 3072))  # each of its trials holds the payload twice while loading
    runs = collections.defaultdict(list)
    for way, mib in plan:
        runs[way, mib].append(in_new_process(one_run, way, entry, mib, trials))

    def above_empty(way, mib, key):
        own, empty = (
            statistics.median(r[key] for r in runs[k]) for k in ((way, mib), ("empty", 0))
        )
        return own - empty if key == "seconds" else max(own - empty, 0) / MIB / mib

    results = collections.defaultdict(dict)
    for way, mib in runs.keys() - {("empty", 0)}:
        results[entry, mib, trials][way] = {key: above_empty(way, mib, key) for key in FIGURES}
    return results


def run():
    results = {}
    for entry, trials in itertools.product(["tune.run", "Tuner"], [1, 4]):
        results.update(compare(entry, trials))
    left = {way: in_new_process(left_after_ten_runs, way) for way in ("guard", "hand")}
    draw(results["tune.run", 300, 1], left)

    rows, worst = [], dict.fromkeys(FIGURES, 0.0)
    for (entry, mib, trials), ways in sorted(results.items()):
        cells = []
        for key in FIGURES:
            form = "{:.2f} s" if key == "seconds" else "{:.1%}"
            shown = [
                form.format(ways[w][key]) if w in ways else "no room" for w in ("guard", "hand")
            ]
            cells.append(" / ".join(shown))
            if key != "seconds":
                worst[key] = max(worst[key], ways["guard"][key])
            elif "hand" in ways:
                worst[key] = max(worst[key], ways["guard"][key] / ways["hand"][key])
        rows.append([f"`{entry}`", f"{mib:,} MiB", trials, *cells])
    targets = [
        [
            title,
            f"{worst[key]:.2f}" if key == "seconds" else f"{worst[key]:.1%}",
            verdict(target, worst[key] < bound),
        ]
        for key, (title, target, bound) in FIGURES.items()
    ]
    payloads = f"{left['guard']:.0f} payloads, against {left['hand']:.0f}"
    targets.append(
        ["Left in the store after ten runs", payloads, verdict("Nothing", not left["guard"])]
    )
    return {
        "offloading-runs": table(
            ["Entry", "Payload", "Trials", *(f[0] for f in FIGURES.values())], rows
        ),
        "offloading": table(["Figure", "Worst result", "Target"], targets),
    }


def draw(ways, left):
    import matplotlib.pyplot as plt

    panels = [
        (
            title,
            [ways[w][key] for w in ("guard", "hand")],
            "{:.2f} s" if key == "seconds" else "{:.1%}",
        )
        for key, (title, *_) in FIGURES.items()
    ]
    panels.append(("Payloads left after ten runs", [left["guard"], left["hand"]], "{:.0f}"))
    plt.rcParams.update({"svg.hashsalt": "fixed", "svg.fonttype": "none"})
    figure, axes = plt.subplots(2, 2, figsize=(8, 3), layout="constrained")
    for axis, (title, values, form) in zip(axes.flat, panels, strict=True):
        bars = axis.barh(["guard()", "with_parameters"], values, color=["#1f77b4", "#b0b0b0"])
        axis.bar_label(bars, map(form.format, values), padding=4)
        axis.set(xticks=[], xlim=(0, max(values) * 1.25))
        axis.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("300 MiB of tensors, one trial. Less is better.", fontsize=10)
    figure.savefig(ROOT / "docs" / "offloading.svg", metadata={"Date": None, "Creator": None})
