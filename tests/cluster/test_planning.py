"""`plan_search`, `closure-probe plan`, and the peak that each traced trial leaves."""

import os
import pickle
import random
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from helpers import MIB, eventually, numbers, stored_mib
from ray import tune
from torch import nn

import closure_probe as cp
from closure_probe.cluster import planning
from closure_probe.cluster.search_keys import Space

SPACE = {
    "model": {"width": tune.choice([64, 512]), "depth": tune.randint(1, 6)},
    "batch": tune.grid_search([32, 2048]),
    "optimizer": tune.choice([torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW]),
    "rate": tune.loguniform(1e-4, 1e-1),
    "seed": tune.randint(0, 100),
}


def trainable(steps, device="cpu"):
    def train(config):
        width, depth = config["model"]["width"], config["model"]["depth"]
        hidden = (m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU()))
        model = nn.Sequential(nn.Linear(16, width), *hidden).to(device)
        optimizer = config["optimizer"](model.parameters(), config["rate"], foreach=False)
        for _ in range(steps):
            model(torch.rand(config["batch"], 16).to(device)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if steps > 2:
                tune.report({"folder": tune.get_context().get_trial_dir()})

    return train


def config_of(width, depth, batch, optimizer):
    model = {"width": width, "depth": depth}
    return {"model": model, "batch": batch, "optimizer": optimizer, "rate": 0.1}


def true_bytes(config, device="cpu"):
    with cp.trace_memory() as trace:
        trainable(2, device)(config)
    return trace.peak_bytes


@pytest.fixture(scope="module")
def plan(cluster):
    return cp.plan_search(trainable(10**9), SPACE)


@pytest.mark.ray_from("2.43")
def test_it_finds_the_keys_that_matter_and_is_right(plan):
    assert (plan.keys, plan.doubt) == (("model/width", "model/depth", "batch", "optimizer"), "")
    for values in (64, 1, 32, torch.optim.SGD), (512, 3, 2048, torch.optim.AdamW):
        config = config_of(*values)
        assert plan.total_bytes(config) == pytest.approx(true_bytes(config), rel=0.05)
    assert pickle.loads(pickle.dumps(plan)).total_bytes(config) == plan.total_bytes(config)


@pytest.mark.ray_from("2.43")
def test_the_plan_reads_as_an_answer(plan):
    text = " ".join(plan.to_text("30MiB").split())
    assert "The largest has model/width 512, model/depth 5, batch 2,048, optimizer Adam" in text
    assert 0.5 < plan.share_that_fits("30MiB") < 1
    limit = int(
        text.partition("batch: any with the others at their smallest, up to ")[2].split()[0]
    )
    fit = [plan.fits(config_of(512, 5, limit + n, torch.optim.Adam), "30MiB") for n in (0, 1)]
    assert fit == [True, False]
    assert "consider-accumulation" in text
    assert plan.trials_per_gpu("2GiB") == 3
    assert '{"cpu": 1, "gpu": 0.333}' in " ".join(plan.to_text("2GiB").split())
    assert "consider-" not in plan.to_text("2GiB")
    assert "<del>" in plan.to_html("30MiB")
    assert "<del>" not in plan.to_html()


@pytest.mark.ray_from("2.43")
def test_a_config_that_the_plan_cannot_read(plan):
    with pytest.raises(KeyError, match="lacks model/width"):
        plan.total_bytes({"batch": 3})
    with pytest.raises(ValueError, match="SGD, Adam, AdamW"):
        plan.total_bytes(config_of(64, 1, 32, "Lion"))


@pytest.mark.slow
def test_a_class_with_parameters_is_offloaded_and_repaired_and_ours_stays_as_it_is(cluster, caplog):
    table, lock, net = numbers(2), threading.Lock(), nn.Linear(8, 8)

    class Learner(tune.Trainable):
        def setup(self, config, scale):
            self.optimizer, self.rows = torch.optim.SGD(net.parameters(), 1), config["rows"] * scale

        def step(self):
            with lock:
                net(torch.ones(self.rows, 8) * table[1]).sum().backward()
            self.optimizer.step()
            return {}

    before, learner = net.weight.clone(), tune.with_parameters(Learner, scale=100)
    with cp.guard("1MB", repair=True) as guard:
        plan = cp.plan_search(learner, {"rows": tune.choice([100, 1000])})
    assert {report.subject for report in guard.reports} == {"trainable"}
    assert plan.total_bytes({"rows": 1000}) == pytest.approx(2 * 100_000 * 32, rel=0.01)
    assert net.weight.equal(before)
    assert eventually(lambda: stored_mib() < 1)
    assert all(words in caplog.text for words in ("moved", "rebuilds", "is planning: run 1"))


@pytest.mark.parametrize(
    ("train", "seconds", "words"),
    [
        (lambda config: threading.Event().wait(), 2, "twice within 2 s"),
        pytest.param(lambda config: None, 60, "without stepping", marks=pytest.mark.slow),
        pytest.param(lambda config: config["width"], 60, "'width'.*lack", marks=pytest.mark.slow),
    ],
)
def test_a_trainable_that_cannot_be_planned(cluster, train, seconds, words):
    with pytest.raises(cp.ClosureProbeError, match=words):
        cp.plan_search(train, {}, time_limit=seconds)


@pytest.mark.ray_from("2.43")
def test_each_config_gets_its_own_share(plan):
    card, ask = 2**30, pickle.loads(pickle.dumps(plan.resources("1GiB")))
    configs = config_of(64, 1, 32, torch.optim.SGD), config_of(512, 5, 2048, torch.optim.Adam)
    for config in configs:
        exact = (plan.total_bytes(config) * 1.1 + 560 * MIB) / card
        assert exact <= int(ask(config)["gpu"] * 10_000) / 10_000 < exact + 0.0002
    assert ask(config_of(512, 5, 10**6, torch.optim.Adam)) == {"cpu": 1, "gpu": 1}
    request = tune.trainable.wrap_function(tune.with_resources(lambda config: None, ask))
    assert request.default_resource_request(configs[0]) == ask(configs[0])


RESTORED = """
import os, sys, ray, torch
from ray import tune
import closure_probe as cp

def train(config):
    net = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(net.parameters(), 1)
    for _ in range(2):
        net(torch.ones(config["batch"], 256)).sum().backward()
        optimizer.step()
    if config["batch"] == 2**17 and os.environ["STAGE"] == "first":
        raise OSError("the node went down")
    return {"share": ray.get_runtime_context().get_assigned_resources()}

ray.init(num_cpus=1, num_gpus=1, include_dashboard=False, object_store_memory=10**8)
space, folder = {"batch": tune.grid_search([64, 2**17])}, os.path.abspath("search")
if os.environ["STAGE"] == "first":
    ask = cp.plan_search(train, space).resources("2GiB")
    with open("ask.pickle", "wb") as file:
        ray.cloudpickle.dump(ask, file)
    where = tune.RunConfig("search", os.getcwd())
    tuner = tune.Tuner(tune.with_resources(train, ask), param_space=space, run_config=where)
    assert tuner.fit().num_errors == 1
else:
    with open("ask.pickle", "rb") as file:
        ask = ray.cloudpickle.load(file)
    tuner = tune.Tuner.restore(folder, tune.with_resources(train, ask), restart_errored=True)
    for result in tuner.fit():
        given = next(n for name, n in result.metrics["share"].items() if name.startswith("GPU"))
        assert abs(given - ask(result.config)["gpu"]) < 1e-9
"""


@pytest.mark.long
@pytest.mark.ray_from("2.43")
def test_a_search_with_shares_is_restored_in_another_process(script):
    for stage in ("first", "second"):
        script(RESTORED, env={"STAGE": stage, "RAY_ADDRESS": "local"})


@pytest.mark.slow
def test_a_laptop_plans_for_a_gpu_and_keeps_its_checkpoint(cluster, tmp_path):
    (checkpoint := tmp_path / "best.pt").write_text("last week's")

    def train(config):
        if config["needs_cuda"]:
            torch.ones(1).cuda()
        rows, net = torch.utils.data.TensorDataset(torch.ones(2**20, 64)), nn.Linear(64, 64)
        optimizer = torch.optim.SGD(net.parameters(), 1)
        for (batch,) in torch.utils.data.DataLoader(rows, 8):
            net(batch).sum().backward()
            optimizer.step()
        torch.save(net.state_dict(), checkpoint)
        net.load_state_dict(torch.load(checkpoint))

    asked = {"resources_per_trial": {"cpu": 8, "gpu": 1}}
    plan = cp.plan_search(train, {"needs_cuda": False}, **asked)
    assert (plan.doubt, checkpoint.read_text(), plan.largest_bytes // MIB) == (
        "",
        "last week's",
        256,
    )
    text = " ".join(plan.to_text("600MiB").split())
    assert all(words in text for words in ("planned on the CPU", "Every config fits", '"cpu": 8'))
    assert "0% of the configs fit" in plan.to_text("500MiB")
    with pytest.raises(cp.ClosureProbeError, match="needs CUDA"):
        cp.plan_search(train, {"needs_cuda": True}, **asked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "limits", "words"),
    [
        (lambda: threading.Event().wait(), {"time_limit": 10}, "raise time_limit="),
        (lambda: os._exit(1), {}, "raised ActorDiedError|raised RayActorError"),
        pytest.param(
            lambda: threading.Event().wait(),
            {"total_time": 45},
            "45 s of total_time= ran out",
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_plan_that_is_cut_short_has_the_largest_config(cluster, mishap, limits, words):
    short, base = trainable(2), config_of(64, 3, 8, torch.optim.SGD)

    def train(config):
        vars(torch).setdefault("depths", []).append(config["depth"])
        if 3 in torch.depths and config["depth"] == 1:
            mishap()
        short({**base, "model": {"width": 64, **config}})

    plan = cp.plan_search(train, {"depth": tune.choice([1, 3])}, **limits)
    assert re.search(f"count as the largest, because .*({words})", plan.doubt)
    assert plan.total_bytes({"depth": 1}) == true_bytes(base)


@pytest.mark.slow
def test_a_class_that_changes_in_a_later_iteration(cluster):
    class Learner(tune.Trainable):
        def setup(self, config):
            self.net = nn.Linear(256, 256)
            self.optimizer = torch.optim.SGD(self.net.parameters(), 1)

        def step(self):
            self.net(torch.ones(4096 if self.iteration == 7 else 1, 256)).sum().backward()
            self.optimizer.step()
            return {}

    plan = cp.plan_search(Learner, {})
    assert (plan.doubt, plan.largest_bytes // MIB) == ("", 8)


@pytest.mark.slow
@pytest.mark.ray_from("2.51")
@pytest.mark.parametrize("is_in_tune", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_worker_of_train_is_planned_with_what_ddp_adds(cluster, is_in_tune):
    import ray.train.torch

    def loop(config):
        net = ray.train.torch.prepare_model(nn.Linear(1024, 1024))
        optimizer = torch.optim.SGD(net.parameters(), 1)
        rows = torch.utils.data.DataLoader(torch.ones(1, 1024).expand(10**6, 1024), config["batch"])
        rows = ray.train.torch.prepare_data_loader(rows, add_dist_sampler=False)
        while True:
            for batch in rows:
                net(batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            ray.train.report({})

    def trainer(config):
        scaling = ray.train.ScalingConfig(num_workers=8)
        return ray.train.torch.TorchTrainer(loop, train_loop_config=config, scaling_config=scaling)

    if is_in_tune:
        plan = cp.plan_search(lambda config: trainer(config).fit(), {"batch": 2})
    else:
        plan = cp.plan_search(trainer({"batch": 2}), {})
    assert plan.largest_bytes == pytest.approx(3 * 4 * MIB, rel=0.02)  # weights, gradients, buckets
    assert (plan.doubt, str(plan)[:11]) == ("", "Each worker")


def keys_of(param_space, scheduler=None, search_alg=None):
    space = planning._space(planning.Search(None, param_space, None, scheduler, search_alg))
    assert space.config({}).keys() >= param_space.keys()
    return {key.name: (key.low, key.high, key.is_unbounded) for key in space.varying}


def test_the_space_has_what_a_scheduler_or_a_searcher_can_reach():
    import optuna
    from hyperopt import hp
    from ray.tune.schedulers import PopulationBasedTraining
    from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher
    from ray.tune.search.hyperopt import HyperOptSearch
    from ray.tune.search.optuna import OptunaSearch

    mutations = {"batch": [16, 64], "net": {"width": tune.randint(8, 65)}}
    mutations["length"] = lambda: random.randint(10, 200)
    found = keys_of(
        {"batch": 128, "net": {"width": 4}}, PopulationBasedTraining(hyperparam_mutations=mutations)
    )
    assert found.pop("length")[1:] == (pytest.approx(200, abs=3), True)
    assert found == {"batch": (16, 128, False), "net/width": (4, 64, True)}

    for searcher in (
        OptunaSearch({"batch": optuna.distributions.IntDistribution(8, 64)}, "loss", "min"),
        ConcurrencyLimiter(HyperOptSearch({"batch": hp.choice("b", [8, 64])}, "loss", "min"), 1),
        HyperOptSearch({"batch": hp.quniform("b", 8, 64, 8)}, "loss", "min"),
        BasicVariantGenerator(points_to_evaluate=[{"batch": 8}, {"batch": 64}]),
    ):
        assert keys_of({}, search_alg=searcher) == {"batch": (8, 64, False)}
    assert keys_of({"n": tune.choice([1, 2])}, search_alg=OptunaSearch()) == {"n": (1, 2, False)}
    for unreadable in OptunaSearch(lambda trial: None, "loss", "min"), Searcher():
        with pytest.raises(
            cp.ClosureProbeError, match=f"{type(unreadable).__name__} cannot be read"
        ):
            keys_of({}, search_alg=unreadable)


@pytest.mark.integration
def test_the_space_has_the_bounds_of_pb2_and_of_bayesopt():
    from ray.tune.schedulers.pb2 import PB2
    from ray.tune.search.bayesopt import BayesOptSearch

    scheduler = PB2(hyperparam_bounds={"net": {"width": [8, 64]}, "rate": [0.1, 0.5]})
    found = keys_of({"net": {"width": 4}, "rate": 0.2}, scheduler)
    assert found == {"net/width": (4, 64, False), "rate": (0.1, 0.5, False)}
    searcher = BayesOptSearch({"batch": (8, 64)}, "loss", "min")
    assert keys_of({}, search_alg=searcher) == {"batch": (8, 64, False)}


def test_a_sample_from_is_bounded_followed_or_refused():
    state = np.random.get_state()[1].copy(), random.getstate()
    space = Space(
        {
            "width": tune.sample_from(lambda _: 2 ** np.random.randint(2, 5)),
            "layers": [tune.sample_from(lambda spec: spec.config.width * 4), tune.randn()],
        }
    )
    assert [(key.name, key.kind) for key in space.keys] == [
        ("layers/1", "real"),
        ("width", "whole"),
    ]
    assert space.keys[1].values == (4, 8, 16)
    assert space.config({"width": 3, "layers/1": 0.5}) == {"width": 3, "layers": [12, 0.5]}
    assert (np.random.get_state()[1] == state[0]).all()
    assert random.getstate() == state[1]
    with pytest.raises(cp.ClosureProbeError, match="width cannot be bounded"):
        Space({"width": tune.sample_from(lambda _: np.random.geometric(0.01))})


SCRIPT = """
import os, torch
from ray import tune

def train(config):
    net = torch.nn.Linear(256, 256)
    optimizer = torch.optim.SGD(net.parameters(), 1)
    while True:
        net(torch.ones(config["batch"], 256)).sum().backward()
        optimizer.step()
        tune.report({})

pbt = tune.schedulers.PopulationBasedTraining(hyperparam_mutations={"batch": [64, 4096]})
where = tune.RunConfig(storage_path=os.path.abspath("results"))
how = tune.TuneConfig(scheduler=pbt)
tune.Tuner(train, param_space={"batch": 64}, tune_config=how, run_config=where).fit()
print("the search ran")
"""


@pytest.mark.slow
@pytest.mark.ray_from("2.43")
@pytest.mark.parametrize(
    ("memory", "status"), [("2MiB", 1), pytest.param("1GiB", 0, marks=pytest.mark.long)]
)
def test_the_command(running_ray, tmp_path, memory, status):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "closure_probe", "plan", "--memory", memory]
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run([*command, "-o", "plan.html", "train.py"], **options)
    assert done.returncode == status, done.stderr
    assert ("50% of the configs fit" if status else "Every config fits") in done.stdout
    assert "the search ran" not in done.stdout + done.stderr
    assert not (tmp_path / "results").exists()
    assert "batch 4,096" in (tmp_path / "plan.html").read_text()


TUNED_TRAINER = """
import ray, torch
from ray import train, tune
from ray.train.torch import TorchTrainer

def loop(config):
    net = torch.nn.Linear(256, config["model"]["width"])
    optimizer = torch.optim.SGD(net.parameters(), config["model"]["rate"])
    rows = 4096 // train.get_context().get_world_size()
    while True:
        net(torch.ones(rows, 256)).sum().backward()
        optimizer.step()
        train.report({})

ray.init(runtime_env={"env_vars": {"RAY_TRAIN_V2_ENABLED": "0"}})
space = {
    "train_loop_config": {"model": {"width": tune.choice([256, 4096])}},
    "scaling_config": train.ScalingConfig(num_workers=tune.grid_search([1, 2])),
}
trainer = TorchTrainer(loop, train_loop_config={"model": {"width": 1, "rate": 0.1}})
tune.Tuner(trainer, param_space=space).fit()
"""


@pytest.mark.slow
def test_the_command_plans_a_trainer_in_a_tuner(running_ray, tmp_path):
    (tmp_path / "train.py").write_text(TUNED_TRAINER)
    command = [sys.executable, "-m", "closure_probe", "plan", "--memory", "60MiB", "train.py"]
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    done = subprocess.run(command, env=os.environ | {"RAY_TRAIN_V2_ENABLED": "0"}, **options)
    assert "75% of the configs fit" in done.stdout, done.stderr
    assert "width 4,096, scaling_config/num_workers 1." in " ".join(done.stdout.split())


@pytest.mark.cuda
@pytest.mark.slow
def test_a_card_that_no_config_fits_can_still_plan(cluster, simulated):
    train = trainable(10**9, "cuda")

    def on_a_small_card(config):
        sys.modules["simulation"].native().set_capacity(24 * MIB)
        train(config)

    model = {"width": tune.choice([1024, 2048]), "depth": 2}
    space = {**SPACE, "model": model, "optimizer": torch.optim.Adam}
    plan = cp.plan_search(on_a_small_card, space, resources_per_trial={"gpu": 1})
    config = config_of(2048, 2, 2048, torch.optim.Adam)
    assert plan.total_bytes(config) == pytest.approx(true_bytes(config, "cuda"), rel=0.05)
    assert "trials share a card of 8.0 GiB" in " ".join(str(plan).split())


@pytest.mark.ray_from("2.43")
@pytest.mark.parametrize("is_class", [False, True])
def test_each_traced_trial_leaves_its_peak_also_when_the_run_raises(cluster, caplog, is_class):
    def train(config):
        while True:
            tune.report({"size": torch.empty(config["size"], dtype=torch.uint8).numel()})

    class Stepping(tune.Trainable):
        def step(self):
            return {"size": torch.empty(self.config["size"], dtype=torch.uint8).numel()}

        def reset_config(self, config):
            return True

    space, stop = {"size": tune.grid_search([MIB, 2 * MIB, 2**60])}, {"training_iteration": 2}
    options = {"stop": stop, "reuse_actors": True, "max_concurrent_trials": 1, "verbose": 0}
    with cp.guard(trace_memory=True) as guard, pytest.raises(tune.TuneError):
        tune.run(Stepping if is_class else train, config=space, **options)
    outcomes = {each.config["size"]: (each.peak_bytes, each.ran_out) for each in guard.trials}
    assert outcomes == {MIB: (MIB, False), 2 * MIB: (2 * MIB, False), 2**60: (0, True)}
    assert f"1.0 MiB to 2.0 MiB. Memory ran out in {guard.trials[2].trial_id}" in caplog.text


@pytest.mark.slow
@pytest.mark.ray_from("2.43")
def test_what_each_trial_leaves_in_a_reused_actor_is_found(cluster, caplog):
    kept = []

    def train(config):
        kept.append(nn.Linear(1024, 512 + config["n"]))

    options = {"reuse_actors": True, "max_concurrent_trials": 1, "verbose": 0}
    with cp.guard(trace_memory=True) as guard:
        tune.run(train, config={"n": tune.grid_search([0, 1, 2])}, **options)
    first, _, third = (trial.trace.findings for trial in guard.trials)
    assert [finding.code for finding in (*first, *third) if not finding.is_choice] == [
        "left-by-trials"
    ]
    assert "kept. Earlier trials left 4.0 MiB" in third[0].message
    assert "Memory piles up in" in caplog.text


@pytest.mark.slow
@pytest.mark.ray_from("2.51")
@pytest.mark.parametrize("is_in_tune", [pytest.param(False, marks=pytest.mark.long), True])
def test_trains_workers_are_traced(cluster, tmp_path, is_in_tune):
    from ray.train import RunConfig, ScalingConfig, get_context
    from ray.train.torch import TorchTrainer

    def loop(config):
        torch.empty(config["size"] * (get_context().get_world_rank() + 1), dtype=torch.uint8)

    def fit(config):
        scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
        where = RunConfig(storage_path=str(tmp_path))
        TorchTrainer(loop, train_loop_config=config, scaling_config=scaling, run_config=where).fit()

    with cp.guard(trace_memory=True) as guard:
        tune.run(fit, config={"size": MIB}, verbose=0) if is_in_tune else fit({"size": MIB})
    peaks = [(trial.trial_id[-8:], trial.peak_bytes) for trial in guard.trials]
    assert peaks == [("worker 0", MIB), ("worker 1", 2 * MIB)]
