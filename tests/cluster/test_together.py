"""What Ray pickles together is packed together, and at the time when Ray would pickle it."""

import importlib
import sqlite3
import threading
import warnings
from types import SimpleNamespace

import pytest
import ray
import torch
from helpers import is_mapped, numbers, scores
from ray import tune
from torch import nn

import closure_probe as cp
from closure_probe.repair import rebuilders


@pytest.mark.slow
def test_references_in_a_config_survive_and_a_trial_loads_only_its_own_option(cluster):
    class Head:
        def __init__(self, name, backbone, shared):
            self.name, self.backbone, self.shared, self.data = name, backbone, shared, numbers(2)

        def __setstate__(self, state):
            vars(self).update(state)
            vars(threading.current_thread()).setdefault("heads", []).append(self.name)

    def train(config):
        model, head = config["model"], config["head"]
        tied = [
            config["fit"]["optimizer"].param_groups[0]["params"][0] is model.weight,
            config["sampled"].param_groups[0]["params"][0] is config["other"].weight,
            config["light"].bias is model.bias,
            head.backbone is model,
            head.shared is config["tail"].shared,
        ]
        return {"score": (tied, vars(threading.current_thread())["heads"])}

    model, shared = nn.Linear(600, 600), [0]
    space = {
        "head": tune.grid_search([Head(name, model, shared) for name in "ab"]),
        "tail": tune.choice([SimpleNamespace(shared=shared)]),
        "fit": {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "rate": 0.1},
        "light": SimpleNamespace(bias=model.bias),
        "model": model,
        "other": nn.Linear(600, 600),
        "sampled": tune.sample_from(
            lambda config: torch.optim.SGD(config["other"].parameters(), 1)
        ),
    }
    with cp.guard(repair=True):
        seen = scores(train, config=space, reuse_actors=True, max_concurrent_trials=1)
    assert seen == [([True] * 5, ["a"]), ([True] * 5, ["b"])]


def test_a_tuner_keeps_a_scripted_model_with_its_optimizer(cluster):
    def train(config):
        [weight] = config["optimizer"].param_groups[0]["params"]
        return {"score": (weight is config["model"].weight, config["lock"].locked())}

    model = torch.jit.script(nn.Linear(2, 2, bias=False))
    space = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    space["lock"] = tune.choice([threading.Lock()])
    tuner = tune.Tuner(train, param_space=space)
    with cp.guard(repair=True):
        [result] = tuner.fit()
    assert (result.metrics["score"], result.config["model"]) == ((True, False), model)


@pytest.mark.slow
@pytest.mark.ray_from("2.60")  # Train V1 would wait for a third CPU
def test_a_trainer_that_is_built_in_a_trial_gets_what_the_trial_has(cluster, tmp_path, monkeypatch):
    (tmp_path / "far_away.py").write_text("def seven(): return 7")
    monkeypatch.syspath_prepend(tmp_path)
    far_away, lock = importlib.import_module("far_away"), threading.Lock()
    model = torch.jit.script(nn.Linear(1, 1))

    def loop(config):
        with config["lock"]:
            (tmp_path / "seen").write_text(f"{far_away.seven()} {model.bias.item()}")

    def train(config):
        from ray.train.torch import TorchTrainer

        nn.init.ones_(model.bias)
        TorchTrainer(loop, train_loop_config={"lock": lock}).fit()
        return {"score": (tmp_path / "seen").read_text()}

    with cp.guard(repair=True):
        assert scores(train) == ["7 1.0"]


def test_a_light_value_that_shares_only_what_is_imported_stays_readable(cluster, tmp_path):
    import numpy as np

    kind = type("Kind", (), {"table": [1]})
    light = {"rate": np.float64(0.25), "dtype": torch.float32, "act": torch.relu, "own": kind()}
    heavy = SimpleNamespace(data=np.ones(200_000), tensor=torch.ones(1), also=[*light.values()][:3])
    heavy.own = kind()
    with cp.guard(repair=True) as guard:
        scores(
            lambda config: {"score": 1},
            config={**light, "heavy": heavy},
            storage_path=str(tmp_path),
        )
    assert [report.subject for report in guard.reports] == ["config value", "trainable"]
    assert next(tmp_path.rglob("params.json")).read_text().count("<param_space") == 1


def test_each_trial_rebuilds_on_its_own_thread(cluster, monkeypatch):
    class Database:
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def one(self):
            return self.connection.execute("select 1").fetchone()[0]

    monkeypatch.setattr(rebuilders, "_registered", {Database: lambda _: (Database, ())})
    captured = Database()

    def train(config, given):
        return {"score": captured.one() + given.one() + config["database"].one()}

    options = {"num_samples": 2, "reuse_actors": True, "max_concurrent_trials": 1}
    with cp.guard(repair=True):
        trainable = tune.with_parameters(train, given=Database())
        assert scores(trainable, config={"database": Database()}, **options) == [3, 3]


def test_a_data_function_is_taken_each_time_that_its_dataset_runs(cluster):
    import ray.data

    state = SimpleNamespace(by=1, lock=None)

    def scale(row):
        return {"id": row["id"] * state.by}

    rows = ray.data.from_items([{"id": 1}])
    with cp.guard(repair=True) as guard:
        repaired = rows.map(scale)
    state.by, state.lock = 10, threading.Lock()
    assert (repaired.take_all(), len(guard.reports)) == ([{"id": 10}], 1)

    with cp.guard(on_oversize="raise"), pytest.raises(cp.UnpicklableCaptureError):
        rows.map(scale)
    with cp.guard() as guard:
        plain = rows.map(scale)
    assert guard.reports[0].paths_with("unpicklable") == ["state.lock"]
    with pytest.raises(cp.UnpicklableCaptureError, match=r"state\.lock"):
        plain.take_all()
    state.by, state.lock = 20, None
    assert plain.take_all() == [{"id": 20}]

    table = numbers(2)  # Data's own detached actors are there by now, and stop no offloading
    with cp.guard("1MB") as guard, warnings.catch_warnings():
        warnings.simplefilter("error", cp.ClosureSizeWarning)
        assert ray.get(ray.remote(lambda: table[3]).remote()) == 3


def test_a_task_that_failed_to_load_is_loaded_again(cluster, tmp_path):
    class Flaky:
        def __reduce__(self):
            return (tmp_path / "disk").read_text, ()

    flaky, table = Flaky(), numbers(1)
    task = ray.remote(lambda: (flaky, int(table[3])))
    with cp.guard(0):
        for result in [task.remote() for _ in range(8)]:  # enough to reach every idle worker
            with pytest.raises(RuntimeError, match="load flaky: FileNotFoundError"):
                ray.get(result)
    (tmp_path / "disk").write_text("back")
    assert ray.get([task.remote() for _ in range(8)]) == [("back", 3)] * 8


@pytest.mark.slow
def test_a_worker_needs_no_numpy(cluster, tmp_path):
    (tmp_path / "numpy.py").write_text("raise ModuleNotFoundError('numpy', name='numpy')")
    weights = torch.ones(10**6)

    @ray.remote(runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    class Holder:
        def describe(self):
            return weights.sum().item(), is_mapped(weights)

    with cp.guard("1MB"):
        assert ray.get(Holder.remote().describe.remote()) == (10**6, True)
