"""Heavy values in a `param_space`, under `repair`."""

import os
import threading

import numpy as np
import pytest
from helpers import eventually, numbers, scores, stored_mib
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import closure_probe as cp


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.ray_from("2.43")
def test_constants_and_options_reach_trials_and_results_and_no_file(cluster, tmp_path):
    def train(config):
        with config["lock"]:
            sizes = [len(config[key]) for key in ("grid", "rows")] + [len(config["data"]["x"])]
        tune.report({"score": sum(sizes) + config["length"]})

    x, rows, options = numbers(8), [0.5] * 200_000, [numbers(2), numbers(4), [1, 2]]
    space = {
        "data": {"x": x, "rate": tune.uniform(0, 1)},
        "rows": rows,
        "grid": tune.grid_search(options),
        "length": tune.sample_from(lambda config: len(config["rows"])),
        "lock": threading.Lock(),
    }
    before = stored_mib()
    with cp.guard(repair=True):
        trainable = tune.with_resources(
            train, lambda config: {"cpu": len(config["rows"]) // 200_000}
        )
        analysis = tune.run(trainable, config=space, storage_path=str(tmp_path), reuse_actors=True)
    for trial, option in zip(analysis.trials, options, strict=True):
        assert trial.last_result["score"] == len(option) + len(x) + 400_000
        for config in (trial.config, trial.last_result["config"]):
            assert np.array_equal(config["grid"], option)
            assert config["data"]["x"] is x
    assert space["grid"]["grid_search"][0] is options[0]
    assert bytes_in(tmp_path) < 10**6
    assert "<param_space['rows']: list, 1.7 MiB>" in next(tmp_path.rglob("params.json")).read_text()
    assert eventually(lambda: stored_mib() < before + 1)


def test_a_searcher_chooses_among_heavy_options(cluster):
    from ray.tune.search.optuna import OptunaSearch

    space = {"table": tune.choice([numbers(1.5), numbers(2)])}
    searching = tune.TuneConfig("max", "score", OptunaSearch(seed=0))
    tuner = tune.Tuner(
        lambda config: {"score": len(config["table"])}, param_space=space, tune_config=searching
    )
    with cp.guard(repair=True):
        best = tuner.fit().get_best_result()
    assert best.metrics["score"] == len(best.config["table"])


@pytest.mark.slow
def test_a_restored_tuner_needs_its_param_space_again(cluster, tmp_path):
    def train(config):
        assert os.path.exists(tmp_path / "mended")
        return {"score": len(config["table"])}

    space, path = {"table": numbers(2)}, str(tmp_path / "search")
    with cp.guard(repair=True):
        storing = tune.RunConfig("search", str(tmp_path))
        assert tune.Tuner(train, param_space=space, run_config=storing).fit().errors
        (tmp_path / "mended").touch()
        (result,) = tune.Tuner.restore(path, train, restart_errored=True).fit()
        assert "give it the same param_space again" in str(result.error)
        (result,) = tune.Tuner.restore(path, train, restart_errored=True, param_space=space).fit()
    assert result.metrics["score"] == len(result.config["table"]) == 2**18
    assert bytes_in(tmp_path) < 10**6


@pytest.mark.slow
def test_a_scheduler_that_passes_configs_between_trials(cluster, tmp_path):
    class Climber(tune.Trainable):
        def step(self):
            return {"score": self.config["rate"] * len(self.config["table"])}

        def save_checkpoint(self, folder):
            return {}

        def load_checkpoint(self, checkpoint):
            pass

        def reset_config(self, config):
            return True

    scheduler = PopulationBasedTraining(
        "training_iteration", "score", "max", 1, hyperparam_mutations={"rate": [1, 2]}, synch=True
    )
    space = {"table": numbers(2), "rate": tune.grid_search([1, 2])}
    options = {
        "stop": {"training_iteration": 2},
        "storage_path": str(tmp_path),
        "reuse_actors": True,
    }
    with cp.guard(repair=True):
        assert set(scores(Climber, config=space, scheduler=scheduler, **options)) <= {2**18, 2**19}
    assert list(tmp_path.rglob("pbt_global.txt"))
    assert bytes_in(tmp_path) < 10**6


def test_raise_still_refuses(cluster):
    with cp.guard(on_oversize="raise", repair=True), pytest.raises(cp.ClosureTooLargeError):
        scores(lambda config: {}, config={"table": numbers(2)})


def test_an_experiment_object_keeps_its_own_config(cluster):
    table = numbers(2)
    experiment = tune.Experiment(
        "own", lambda c: {"score": len(c["table"])}, config={"table": table}
    )
    with cp.guard(repair=True):
        assert scores(experiment) == [len(table)]
    assert experiment.spec["config"]["table"] is table
