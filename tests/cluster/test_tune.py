"""Offloaded trainables on a real Ray: sharing, lifetime, and the rest of Tune."""

import gc
import os
import re
import runpy
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from helpers import MIB, eventually, numbers, scores, stored_mib
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search.hyperopt import HyperOptSearch
from ray.tune.search.optuna import OptunaSearch

import closure_probe as cp
from closure_probe.cluster.payloads import Payload

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps copy-on-write")


@pytest.fixture(autouse=True)
def guard(cluster):
    with cp.guard(budget=0) as guard:
        yield guard


def is_freed():
    return eventually(lambda: stored_mib() < 1)


@linux
@pytest.mark.parametrize("copy_on_write", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_trials_share_what_they_read_and_keep_their_writes(copy_on_write):
    tensor, array = torch.ones(25 * MIB), np.ones(10 * MIB)

    def train(config):
        import psutil

        before = float(tensor.sum() + array.sum())
        tensor[:10] = array[:10] = 0
        maps = psutil.Process().memory_maps(grouped=False)
        spans = [(*(int(n, 16) for n in m.addr.split("-")), m.anonymous) for m in maps]
        addresses = tensor.data_ptr(), array.ctypes.data
        own = sum(size for start, end, size in spans if any(start <= a < end for a in addresses))
        return {"score": (before, own < 2**20)}

    with cp.guard(copy_on_write=copy_on_write):
        results = scores(train, num_samples=2, max_concurrent_trials=1)
    assert results == [(35 * MIB, copy_on_write)] * 2
    assert tensor.min() == array.min() == 1


def test_an_actor_and_a_reference_that_only_the_trainable_held_outlive_the_run():
    @ray.remote(num_cpus=0)
    class Collector:
        def add(self, number):
            return number + 1

    def search():
        collector, ref, padding = Collector.options(name="kept").remote(), ray.put(7), numbers(2)

        def train(config):
            return {"score": ray.get(collector.add.remote(ref)) + padding[0]}

        assert scores(train) == [8]
        return ref.hex().encode()

    with cp.guard("1MB"):
        name = search()
    gc.collect()
    assert eventually(lambda: stored_mib() < 1)
    assert name in ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    assert ray.get(ray.get_actor("kept").add.remote(1)) == 2
    ray.kill(ray.get_actor("kept"))


@pytest.mark.slow
def test_loader_workers_by_fork_and_by_spawn():
    dataset = torch.utils.data.TensorDataset(torch.ones(1000, 256))

    def train(config):
        options = {"num_workers": 1, "multiprocessing_context": config["start"]}
        loader = torch.utils.data.DataLoader(dataset, batch_size=100, **options)
        return {"score": sum(int(batch.sum()) for (batch,) in loader)}

    assert scores(train, config={"start": tune.grid_search(["fork", "spawn"])}) == [256_000] * 2


@pytest.mark.slow
def test_each_run_sees_its_own_submission_and_holds_one_payload():
    assert is_freed()
    data, in_store = numbers(50), []

    class Watch(tune.Callback):
        def on_trial_result(self, **info):
            in_store.append(int(stored_mib()))

    for task in range(3):
        data[0] = task
        assert scores(lambda config: {"score": data[0]}, callbacks=[Watch()]) == [task]
        assert is_freed()
    assert set(in_store) == {50}


@pytest.mark.parametrize("ending", ["trial fails", "tune refuses", "callback raises", "ctrl-c"])
@pytest.mark.ray_from("2.43")
def test_the_payload_is_freed_however_the_run_ends(ending):
    data = numbers(20)

    def train(config):
        while True:
            tune.report({"score": 1 // (ending != "trial fails") + len(data)})

    class Interrupt(tune.Callback):
        def on_trial_result(self, **info):
            if ending == "callback raises":
                raise KeyError
            if info["result"]["training_iteration"] == 1:
                os.kill(os.getpid(), signal.SIGINT)

    options = {"callbacks": [Interrupt()], "mode": "odd" if ending == "tune refuses" else None}
    handler = signal.getsignal(signal.SIGINT)
    try:
        outcome = tune.run(train, verbose=0, **options)
    except (tune.TuneError, ValueError) as error:
        outcome = error  # its traceback holds every frame of the run
    finally:
        signal.signal(signal.SIGINT, handler)
    assert isinstance(outcome, Exception) == (ending != "ctrl-c")
    assert is_freed()


def counting_class():
    class Counting(tune.Trainable):
        table = numbers(1)

        @classmethod
        def default_resource_request(cls, config):
            return tune.PlacementGroupFactory([{"CPU": cls.table[1] / 2}, {"CPU": 0.25}])

        def setup(self, config):
            self.total = 0

        def step(self):
            marker = self.config.get("die_once")
            if marker and self.iteration == 2 and not os.path.exists(marker):
                Path(marker).touch()
                os._exit(1)
            self.total += int(self.table[10]) * self.config["rate"]
            return {"score": self.total, "cpus": self.trial_resources.required_resources["CPU"]}

        def save_checkpoint(self, checkpoint_dir):
            return {"total": self.total}

        def load_checkpoint(self, checkpoint):
            self.total = checkpoint["total"]

        def reset_config(self, new_config):
            return True

    return Counting


@pytest.mark.ray_from("2.43")
def test_a_class_keeps_its_resources_and_resumes_after_its_worker_is_killed(tmp_path):
    counting = counting_class()
    analysis = tune.run(
        counting,
        config={"rate": 1, "die_once": str(tmp_path / "died")},
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        max_failures=1,
        verbose=0,
    )
    [trial] = analysis.trials
    assert (trial.last_result["score"], trial.last_result["cpus"]) == (40, 0.75)
    assert (trial.num_failures, trial.last_result["iterations_since_restore"]) == (1, 2)
    assert trial.get_trainable_cls() is counting


@pytest.mark.slow
def test_population_based_training():
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"other": [1, 2]},
        synch=True,
    )
    config = {"rate": tune.grid_search([0, 1]), "other": 1}
    options = {"metric": "score", "mode": "max", "stop": {"training_iteration": 4}}
    results = scores(
        counting_class(), config=config, scheduler=scheduler, reuse_actors=True, **options
    )
    assert results == [40, 40]  # the idle trial took over the other's checkpoint


@pytest.mark.parametrize(
    "searcher", [HyperOptSearch, pytest.param(OptunaSearch, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_searchers_with_asha_a_generator_and_resources_by_config(searcher):
    data = numbers(1)

    def train(config):
        for step in range(4):
            yield {"score": config["x"] * data[2], "step": step}

    analysis = tune.run(
        tune.with_resources(train, lambda config: {"cpu": 0.5 if config["x"] < 2 else 9}),
        config={"x": tune.uniform(0, 1)},
        search_alg=searcher(),
        scheduler=ASHAScheduler(max_t=3),
        metric="score",
        mode="max",
        num_samples=3,
        reuse_actors=True,
        verbose=0,
    )
    assert [t.last_result["score"] / t.config["x"] for t in analysis.trials] == [2, 2, 2]


@pytest.mark.ray_from("2.43")
@pytest.mark.slow
def test_a_function_restores_its_checkpoint_after_a_failure():
    data = numbers(1)

    def train(config):
        import tempfile

        if tune.get_checkpoint():
            return {"score": int(data[3])}
        with tempfile.TemporaryDirectory() as folder:
            data[3] = -1
            tune.report({"score": 0}, checkpoint=tune.Checkpoint.from_directory(folder))
        raise RuntimeError

    assert scores(train, max_failures=1) == [3]


def test_it_looks_and_behaves_as_on_plain_ray_also_in_a_reused_actor(tmp_path):
    data = np.zeros(MIB)

    def objective(config):
        data[0] += 1
        if config["n"] == 3:
            raise ZeroDivisionError("from the trial")
        return {"score": data[0]}

    def outcome(budget):
        with cp.guard(budget):
            trials = tune.run(
                objective,
                config={"n": tune.grid_search([1, 2, 3])},
                storage_path=str(tmp_path / str(budget)),
                reuse_actors=True,
                max_concurrent_trials=1,
                raise_on_failed_trial=False,
                verbose=0,
            ).trials
        error = trials[2].get_pickled_error()
        return (
            [trial.last_result.get("score") for trial in trials],
            [str(trial).replace(trial.trial_id, "") for trial in trials],
            [Path(trials[0].path).parent.name[:10], *sorted(os.listdir(trials[0].path))[1:]],
            sorted(trials[0].last_result),
            (type(error.cause), re.sub(r"pid=.*actor_id=\w+", "", str(error).splitlines()[0])),
        )

    offloaded = outcome(0)
    assert offloaded == outcome("20MB")
    assert offloaded[0][:2] == [1, 2]


@pytest.mark.slow
def test_registered_names_and_run_experiments(guard):
    data = numbers(60)
    tune.register_trainable("named", lambda config: {"score": int(data[1])})
    data[1] = 5  # as on plain Ray, a name stands for the state at its registration
    assert scores("named", num_samples=2) == [1, 1]
    assert is_freed()

    specs = {
        "a": {"run": "named"},
        "b": {"run": "named"},
        "c": {"run": lambda c: {"score": data[1]}},
    }
    trials = tune.run_experiments(specs, verbose=0)
    assert sorted(trial.last_result["score"] for trial in trials) == [1, 1, 5]
    assert len(guard.reports) == 4
    assert is_freed()


@pytest.mark.slow
def test_a_registration_too_large_for_grpc_lives_in_the_store():
    data = np.zeros(550 * MIB, "u1")
    tune.register_trainable("huge", lambda config: {"score": len(data)})
    assert scores("huge") == scores("huge") == [550 * MIB]
    tune.register_trainable("huge", lambda config: 0)
    assert is_freed()


@pytest.mark.slow
def test_the_name_of_a_finished_run_can_be_run_again_as_on_plain_ray():
    for value in (1, 2):
        data = numbers(2) + value

        def finished(config, data=data):
            return {"score": int(data[0])}

        scores(finished)
        data[0] = -1
        del finished
        gc.collect()
        assert is_freed()
        assert scores("finished") == [value]


@pytest.mark.slow
def test_the_name_of_a_finished_run_that_ray_would_refuse_says_what_to_do():
    def finished(config, data=None):
        return {"score": 1}

    scores(finished)
    finished.__defaults__ = (numbers(110),)
    scores(finished)
    assert is_freed()
    [result] = tune.Tuner("finished", run_config=tune.RunConfig(verbose=0)).fit()
    assert "Submit the trainable itself again" in str(result.error)


def test_a_stand_in_has_its_class_attributes_and_methods():
    seen = []

    class Labelled(tune.Trainable):
        LABEL, table, activation = "x", numbers(2), abs

        @staticmethod
        def double(x):
            return 2 * x

        @classmethod
        def last(cls):
            return int(cls.table[-1])

        def step(self):
            return {"score": self.last(), "done": True}

    class Reader(tune.Callback):
        def on_trial_result(self, trial, **info):
            assert trial.get_trainable_cls() is Labelled
            cls = ray.tune.registry._global_registry.get("trainable_class", "Labelled")
            seen.append((cls.LABEL, cls.double(2), cls.last(), cls.activation(-1), len(cls.table)))
            seen.append((hasattr(cls, "missing"), cls({}).LABEL, len(ray.cloudpickle.dumps(cls))))

    assert scores(Labelled, callbacks=[Reader()]) == [2**18 - 1]
    assert seen[0] == ("x", 4, 2**18 - 1, 1, 2**18)
    assert seen[1][:2] == (False, "x")
    assert seen[1][2] < 100_000


@pytest.mark.parametrize("moment", [pytest.param("before", marks=pytest.mark.slow), "after"])
@pytest.mark.parametrize("kind", ["trainable", "task"])
@pytest.mark.slow
def test_ctrl_c_around_the_put_frees_the_payload_and_leaves_all_usable(monkeypatch, kind, moment):
    data = numbers(20)
    task = ray.remote(lambda: len(data))

    def submit():
        return task.remote() if kind == "task" else scores(lambda config: data)

    def interrupted(self, *args, **kwargs):
        if moment == "after":
            put(self, *args, **kwargs)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(10)

    put = Payload.put
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Tune leaves its own in place
    with monkeypatch.context() as patch:
        patch.setattr(Payload, "put", interrupted)
        with pytest.raises(KeyboardInterrupt) as caught:
            submit()
    assert is_freed(), caught  # the traceback holds every frame
    assert scores(lambda c: {"score": len(data)}) == [ray.get(task.remote())]
    task = caught = None
    assert eventually(lambda: gc.collect() is None or stored_mib() < 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "example",
    [
        "async_hyperband_example",
        "custom_func_checkpointing",
        "hyperband_example",
        "hyperband_function_example",
        "hyperopt_conditional_search_space_example",
        "logging_example",
        "optuna_define_by_run_example",
        "optuna_example",
        "optuna_multiobjective_example",
        "pbt_example",
        "pbt_function",
        "tune_basic_example",
    ],
)
def test_rays_own_examples(example, guard, monkeypatch, tmp_path):
    source = Path(tune.__file__).with_name("examples").joinpath(f"{example}.py").read_text()
    (path := tmp_path / "example.py").write_text(source.replace("sleep(0.1)", "sleep(0.001)"))
    grids, fit = [], tune.Tuner.fit
    monkeypatch.setattr(tune.Tuner, "fit", lambda tuner: grids.append(fit(tuner)) or grids[-1])
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: None)  # it is running already
    monkeypatch.setattr(sys, "argv", [example, "--smoke-test"])
    runpy.run_path(str(path), run_name="__main__")
    assert len(guard.reports) == len(grids) > 0
    assert not any(grid.errors for grid in grids)
