"""A plan is within a tenth of a whole trial, or says why it may not be.

The sample runs are made in this process, with no sandbox. `test_planning.py` has the real worker.
"""

import copy
import itertools
import os
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import closure_probe as cp
from closure_probe.predict import exploration, trial_runs
from closure_probe.predict.plan import Key, Plan, Request
from closure_probe.predict.planner import Runner, fit_search
from closure_probe.predict.sample_runs import without_cudnn_search
from closure_probe.predict.trial_runs import Bench, TrialRun


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(exploration, "SAFE_BYTES", 2**20)
    monkeypatch.setattr(trial_runs, "_MOST_STEADY_STEPS", 80)
    monkeypatch.setattr(trial_runs, "_STEADY_SECONDS", 60)
    monkeypatch.setattr(trial_runs, "_SECONDS_AHEAD", 60)


def plans(train, **space):
    """The plan after each variant. `train` takes a config and a function to report with."""
    keys = [Key.among((name,), options) for name, options in space.items()]
    varying = [key for key in keys if len(key.values) > 1]
    bench = Bench(types.SimpleNamespace(close=lambda: None, reopen=lambda: None), 60)

    def run(values, extent, _progress):
        config = {key.name: key.actual(values.get(key.name, key.low)) for key in keys}

        def start(run):
            train(config, run.on_report)
            run.on_report()  # as Tune does, once the function has returned

        return TrialRun(start, train, bench, extent)

    return (Plan(varying, fitted, Request()) for fitted in fit_search(varying, Runner(run)))


def planned(train, **space):
    return list(plans(train, **space))[-1]


def configs_of(space):
    return [dict(zip(space, v, strict=True)) for v in itertools.product(*space.values())]


def whole(train, config):
    with cp.trace_memory() as trace:
        train(config, lambda: None)
    return trace.peak_bytes


def step(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def program(seed):
    """A trainable with some of the things that real ones do."""
    draw = random.Random(seed)
    names = ["validates", "copies", "accumulates", "pads", "has_judge", "reports", "takes_next"]
    does = types.SimpleNamespace(**{name: draw.random() < 0.5 for name in names})
    lengths = [4] * 384
    first = draw.randrange(170, 300)
    lengths[first : first + 65 : 32] = [12 if does.pads else 4] * 3
    rows = [np.ones((length, 8), "float32") for length in lengths]

    def padded(batch):
        longest = max(map(len, batch))
        return torch.tensor(np.stack([np.resize(row, (longest, 8)) for row in batch]))

    def train(config, report):
        width = config["width"]
        model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width))
        judge = nn.Linear(width, width) if does.has_judge else None
        optimizer = torch.optim.Adam(model.parameters())
        for_judge = judge and torch.optim.Adam(judge.parameters())
        loader, best = DataLoader(rows, 32, collate_fn=padded), None
        for _ in range(3):
            for number, batch in enumerate(loader, 1):
                model(batch).mean().backward()
                if not does.accumulates or number % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            if does.takes_next:
                batches = iter(loader)
                [next(batches) for _ in range(6)]
            if judge:
                step(judge(torch.ones(width)).sum(), for_judge)
            if does.validates:
                with torch.no_grad():
                    model(torch.ones(3000, 8))
            best = copy.deepcopy(model) if does.copies else best
            if does.reports:
                report()

    return train


def mlp(*widths):
    return nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths)))


def changing_program(seed):
    """A trainable that needs more from some epoch on, or after the last."""
    draw = random.Random(seed)
    change = ["unfreezes", "averages", "grows", "keeps", "tests", "tunes", "unrolls"][seed % 7]
    at, kind = draw.randrange(3, 6), draw.choice([torch.optim.SGD, torch.optim.Adam])
    reports_batches = draw.random() < 0.3

    def train(config, report):
        model, kept = mlp(16, config["width"], config["width"], 4), []
        model[:2].requires_grad_(change not in ("unfreezes", "tunes"))

        def on_time():
            if change == "unfreezes":
                model.requires_grad_()
            if change == "averages":
                kept.append(torch.optim.swa_utils.AveragedModel(model))

        def fit(optimizer):
            for epoch in range(6):
                if epoch == at:
                    on_time()
                rows = 2000 if change == "grows" and epoch >= at else 16
                rows, passes = (500, 2 + 6 * (epoch >= at)) if change == "unrolls" else (rows, 1)
                for _ in DataLoader(range(6)):
                    step(sum(model(torch.ones(rows, 16)).sum() for _ in range(passes)), optimizer)
                    if reports_batches:
                        report()
                if change == "keeps":
                    kept.append(copy.deepcopy(model))
                report()

        fit(kind(model.parameters()))
        if change == "tests":
            model(torch.ones(2000, 16))
        if change == "tunes":
            fit(kind(model.requires_grad_().parameters()))

    return train


@pytest.mark.parametrize(
    ("generator", "seed"),
    [
        pytest.param(generator, seed, marks=[pytest.mark.slow] * (seed > 0))
        for generator, count in ((program, 3), (changing_program, 7))
        for seed in range(int(os.getenv("SEEDS", count)))
    ],
)
def test_generated_trainables(generator, seed):
    train = generator(seed)
    plan = planned(train, width=[128, 512])
    assert plan.doubt == ""
    for config in ({"width": 128}, {"width": 512}):
        assert plan.total_bytes(config) == pytest.approx(whole(train, config), rel=0.1)


@pytest.mark.parametrize(
    "space",
    [
        {"epochs": [10, 30], "is_tested": [False]},
        pytest.param({"epochs": [5], "is_tested": [False, True]}, marks=pytest.mark.slow),
    ],
)
def test_a_late_change_that_only_some_configs_have(space):
    def train(config, report):
        model = mlp(16, 64)
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(config["epochs"]):
            step(model(torch.ones(999 if epoch > 20 else 1, 16)).sum(), optimizer)
            report()
        if config["is_tested"]:
            model(torch.ones(999, 16))

    plan = planned(train, **space)
    for config in configs_of(space):
        assert plan.total_bytes(config) == whole(train, config)


@pytest.mark.parametrize("change", ["keeps", "widens"])
def test_a_late_change_that_is_slight_in_the_sample_runs(change):
    """At small widths, the weights are nothing beside the data."""

    def train(config, report):
        data, kept = torch.ones(2**17), []
        model = mlp(4, config["width"], config["width"])
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(6):
            step(model(data[:4]).sum(), optimizer)
            model[1].weight.detach().repeat(4 if (change, epoch) == ("widens", 4) else 1, 1)
            kept += map(copy.deepcopy, [model] * (change == "keeps" and epoch in (0, 3)))
            report()

    plan = planned(train, width=[256, 1024])
    assert plan.doubt == ""
    assert plan.largest_bytes == pytest.approx(whole(train, {"width": 1024}), rel=0.02)


def test_an_error_says_if_a_loop_was_ended_before_its_first_backward_pass():
    def train(config, report):
        model, losses = mlp(4, 4), []
        optimizer = torch.optim.SGD(model.parameters())
        for batch in DataLoader(torch.ones(64, 4)):
            losses.append(model(batch).sum())
            if len(losses) == 16:
                step(sum(losses), optimizer)
                losses.clear()

    with pytest.raises(cp.ClosureProbeError, match="no backward pass in 4 batches"):
        planned(train)


def test_a_batch_that_is_larger_than_the_dataset_is_doubted():
    def train(config, report):
        model = mlp(16, 4096)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in DataLoader(torch.ones(600, 16), config["batch"]):
            step(model(batch).sum(), optimizer)

    assert "exceeds the dataset" in planned(train, batch=[64, 4096]).doubt


PARTS = [
    # The keys of each, and the layers that it makes of their values
    ({"levels": [1, 2, 3, 4, 5]}, lambda levels: mlp(*(16 * 2**n for n in range(levels + 1)))),
    ({"resnet": [18, 34, 50]}, lambda depth: mlp(16, {18: 64, 34: 512, 50: 128}[depth], 4)),
    ({"dropout": [0.0, 0.1, 0.2, 0.5]}, lambda p: nn.Sequential(mlp(16, 256), nn.Dropout(p))),
    ({"floored": [128, 256]}, lambda width: mlp(16, max(width, 64), 64)),
    ({"named": [18, 34, 50]}, lambda depth: mlp(16, 512 if depth == 34 else 64, 4)),
    ({"scale": [0.25, 0.5, 1.0, 2.0]}, lambda scale: mlp(16, *[int(64 * scale)] * 2)),
    (
        {"is_deep": [False, True], "head": ["none", "wide", "thin"]},
        lambda is_deep, head: mlp(16, 128, *[128] * (is_deep and head == "wide")),
    ),
    (
        {"kind": ["linear", "deep"], "hidden": [64, 512]},
        lambda kind, hidden: mlp(16, 4) if kind == "linear" else mlp(16, hidden, 4),
    ),
    (
        {"layers": [1, 2, 3, 4], "second": [64, 512]},
        lambda layers, second: mlp(*[16, 256, second, 4, 4][: layers + 1]),
    ),
    ({"width": [64, 256]}, lambda width: mlp(16, width, width)),
]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] * (seed > 3))
        for seed in range(int(os.getenv("SEEDS", len(PARTS) + 2)))
    ],
)
def test_generated_spaces(seed):
    """The first seeds have each part alone, and later ones have two."""
    parts = PARTS[seed : seed + 1] or random.Random(seed).sample(PARTS, 2)
    space = {name: options for keys, _ in parts for name, options in keys.items()}

    def train(config, report):
        models = nn.ModuleList(build(*map(config.get, keys)) for keys, build in parts)
        optimizer = torch.optim.Adam(models.parameters())
        for _ in range(2):
            step(sum(model(torch.ones(64, 16)).sum() for model in models), optimizer)

    plan = planned(train, **space, rate=[0.1, 0.2])
    assert (plan.keys, plan.doubt) == (tuple(space), "")
    needs = [whole(train, config) for config in configs_of(space)]
    assert list(map(plan.total_bytes, configs_of(space))) == pytest.approx(needs, rel=0.05)
    assert plan.largest_bytes == pytest.approx(max(needs), rel=0.05)
    if list(space) == ["resnet"]:
        assert "resnet: 18 or 50." in plan.to_text(plan.largest_bytes - 1)


def trainable(after_batch=lambda number, kept: None, batches=None):
    def train(config, report):
        model, kept = nn.Linear(64, 64), []
        optimizer = torch.optim.SGD(model.parameters())
        rows = DataLoader(TensorDataset(torch.ones(1, 64).expand(10**6, 64)), 64)
        for number, (batch,) in enumerate(batches() if batches else rows, 1):
            step(model(batch).sum(), optimizer)
            after_batch(number, kept)

    return train


def evaluate():
    torch.ones(10**6)


def rarely_evaluating(config, report):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for number, batch in enumerate(DataLoader(torch.ones(1000, 4)), 1):
        step(model(batch).sum(), optimizer)
        if number % 500 == 0:
            evaluate()


def unfreezing_late(config, report):
    model = mlp(4, 4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model[0].weight.requires_grad = False
    for epoch in range(1000):
        if epoch == 900:
            model[0].weight.requires_grad = True
        step(model(torch.ones(4)).sum(), optimizer)
        report()


def with_epochs(after_epoch=lambda epoch: None, epochs=1000):
    def train(config, report):
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(epochs):
            step(model(torch.ones(4)).sum(), optimizer)
            after_epoch(epoch)
            if epoch % 100 == 99:
                print(f"{epoch}: {model.weight.mean().item()}")
                torch.save(model.state_dict(), os.devnull)
            report()
        model(torch.ones(4))

    return train


def test_code_that_needs_no_memory_or_that_has_run_raises_no_doubt():
    assert planned(with_epochs(epochs=9)).doubt == ""


def of_any_length():
    return DataLoader(range(99), collate_fn=lambda n: [torch.ones(1 + n[0], 64)])


def failing(number, _):
    assert number < 3, "too few"


@pytest.mark.parametrize(
    ("train", "words"),
    [
        (
            trainable(lambda _, kept: kept.append(torch.ones(64))),
            "keeps 256 B for each of 15,625 batches",
        ),
        (trainable(batches=lambda: iter(lambda: [torch.ones(64)], None)), "before a report or the"),
        (trainable(batches=of_any_length), "batches vary in size"),
        (trainable(failing), "raised AssertionError: too few"),
        (rarely_evaluating, "no run reached"),
        (unfreezing_late, "no run reached"),
        (with_epochs(), "no run reached"),
        (with_epochs(lambda epoch: torch.ones(100 * epoch)), "changes later in the trial, at"),
    ],
)
def test_what_a_short_run_cannot_see_is_doubted(train, words):
    assert words in planned(train).doubt


def test_the_largest_config_comes_first_and_stands_for_the_rest():
    def train(config, report):
        torch.backends.cudnn.benchmark = True
        assert not torch.backends.cudnn.benchmark
        model = nn.Sequential(
            *(nn.Linear(config["width"], config["width"]) for _ in range(config["depth"]))
        )
        optimizer = config["optimizer"](model.parameters())
        for _ in range(2):
            step(model(torch.ones(config["width"])).sum(), optimizer)

    optimizers = [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop]
    first, *_, last = plans(train, width=[64, 256], depth=[2, 4], optimizer=optimizers)
    assert first.largest_bytes == last.largest_bytes
    for optimizer in optimizers:
        config = {"width": 256, "depth": 2, "optimizer": optimizer}
        assert last.total_bytes(config) == pytest.approx(
            whole_without_cudnn(train, config), rel=0.02
        )
        assert first.total_bytes(config) == first.largest_bytes
    assert "cudnn.benchmark" in str(last)
    assert not torch.backends.cudnn.benchmark


def whole_without_cudnn(train, config):
    with without_cudnn_search():
        return whole(train, config)
