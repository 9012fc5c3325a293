"""`share=True` maps what Ray stores by itself, and a guard follows into its trials."""

import gc
import sys
import threading

import pytest
import ray
import torch
from helpers import IS_MAPPED, MIB, eventually, is_mapped, numbers, scores, stored_mib
from ray import tune

import closure_probe as cp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares")


def fit(loop, folder, config=None):
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer

    where = RunConfig(storage_path=str(folder))
    TorchTrainer(loop, train_loop_config=config, run_config=where).fit()


def test_it_needs_copy_on_write():
    with pytest.raises(ValueError, match="copy_on_write=False"):
        cp.guard(share=True, copy_on_write=False)
    with pytest.raises(TypeError, match="share must be True or False"):
        cp.probe(share="yes")


def test_parameters_are_mapped_and_writes_stay_private(cluster, caplog):
    def train(config, data, rate):
        tensors = [data["large"], data["small"][7], torch.from_numpy(data["array"])]
        score = [[is_mapped(each), each.sum().item()] for each in tensors]
        for each in tensors:
            each += 1
        return {"score": repr([*score, data["again"] is data["large"], ray.get(data["ref"]), rate])}

    data = {"large": torch.zeros(MIB), "small": [torch.zeros(3000) for _ in range(50)]}
    data.update(again=data["large"], array=numbers(1) * 0, ref=ray.put("kept"))
    with cp.guard(share=True) as guard:
        trainable = tune.with_parameters(train, data=data, rate=2)
        del data
        first = scores(trainable)
    expected = repr([[True, 0.0], [True, 0.0], [True, 0], True, "kept", 2])
    assert first == scores(trainable) == [expected]
    [report] = guard.reports
    assert report.stored.shared_bytes > report.stored_bytes * 0.99
    assert "Workers on a node share all of data['large']" in caplog.text


def test_a_parameter_is_shared_until_it_grows(cluster):
    def train(config, x):
        return {"score": repr([is_mapped(x), x.resize_(2 * MIB)[:MIB].sum().item(), is_mapped(x)])}

    with cp.guard(share=True):
        assert scores(tune.with_parameters(train, x=torch.ones(MIB))) == [f"[True, {MIB}.0, False]"]


@pytest.mark.slow
def test_a_parameter_is_taken_when_ray_starts_as_on_plain_ray(script, running_ray):
    source = """
        import sys, threading, ray, torch, closure_probe as cp
        from ray import tune

        exec(sys.argv[1])

        def train(config, data):
            return {"score": repr([len(data), is_mapped(data[0])])}

        data = [torch.ones(2**20)]
        with cp.guard(share=True, repair=True):
            trainable = tune.with_parameters(train, data=data)
        assert trainable({}) == {"score": "[1, False]"}
        data.append(threading.Lock())
        [trial] = tune.run(trainable, verbose=0).trials
        assert trial.last_result["score"] == "[2, True]"
    """
    script(source, IS_MAPPED)


def test_without_it_the_log_offers_it_for_small_tensors(cluster, caplog):
    memory = [torch.ones(3000) for _ in range(1000)]
    with cp.guard() as guard:
        ray.get(ray.remote(lambda: len(memory)).remote())  # a task's worker maps nothing
        ray.remote(type("Learner", (), {"memory": memory})).remote()
    assert [round(report.share_saves_bytes, -6) for report in guard.reports] == [0, 12_000_000]
    assert caplog.text.count("share=True") == 1


def test_the_log_claims_no_sharing_without_copy_on_write(cluster, caplog):
    with cp.guard(copy_on_write=False):
        ray.remote(type("Learner", (), {"table": numbers(11)})).remote()
    assert "share none of" in caplog.text
    assert "share=True" not in caplog.text


@pytest.mark.slow
@pytest.mark.ray_from("2.60")  # Train V1 gives its loop to `with_parameters`, which never frees it
def test_a_training_loop_and_its_config(cluster, tmp_path):
    features, answer, before = torch.ones(8 * MIB), tmp_path / "answer", stored_mib()

    def loop(config):
        answer.write_text(repr([is_mapped(features), is_mapped(config["labels"]), config["rate"]]))

    with cp.guard(share=True):
        fit(loop, tmp_path, {"labels": torch.ones(MIB), "rate": 2})
    assert answer.read_text() == "[True, True, 2]"
    fit(lambda: None, tmp_path)  # Train itself keeps its last loop
    assert eventually(lambda: gc.collect() is None or stored_mib() < before + 1)


@pytest.mark.slow
def test_map_functions_and_their_arguments(cluster):
    import ray.data

    table = torch.ones(MIB)

    def by_task(row, other):
        return {"task": is_mapped(table) and is_mapped(other)}

    class ByActor:
        def __init__(self, other):
            self.other = other

        def __call__(self, row):
            return {**row, "actor": is_mapped(self.other)}

    with cp.guard(share=True):
        rows = ray.data.range(1).map(by_task, fn_args=[torch.ones(MIB)]).materialize()
        rows = rows.map(ByActor, fn_constructor_args=[table], concurrency=1)
    assert rows.take_all() == [{"task": True, "actor": True}]


@pytest.mark.slow
def test_a_trial_offloads_and_repairs_its_own_tasks_and_imports_us_only_then(cluster):
    def train(config):
        before = "closure_probe" in sys.modules
        table, lock = bytes(110 * 2**20), threading.Lock()
        task = ray.remote(num_cpus=0)(lambda: lock.acquire() and len(table) >> 20)
        return {"score": repr([before, ray.get(task.remote())])}

    assert scores(cp.probe(train, repair=True)) == ["[False, 110]"]


@pytest.mark.slow
def test_raise_does_not_follow_and_a_trials_own_guard_wins(cluster):
    def train(config):
        table = bytes(2**21)
        size = (
            ray.get(ray.remote(num_cpus=0)(lambda: len(table)).remote()) if config["first"] else 0
        )
        own = __import__("closure_probe")
        try:
            with own.guard("1MB", "raise"):
                ray.remote(lambda: table).remote()
        except own.ClosureTooLargeError:
            size += ray.get(ray.remote(num_cpus=0)(lambda: len(table)).remote())
        return {"score": size >> 21}

    with cp.guard("1MB", "raise", share=True):
        assert scores(train, config={"first": tune.grid_search([False, True])}) == [1, 2]


@pytest.mark.slow
@pytest.mark.ray_from("2.60")  # Train V1 would wait for a third CPU
def test_a_trial_that_builds_a_trainer(cluster, tmp_path):
    answer = tmp_path / "answer"

    def train(config):
        from ray.train import RunConfig
        from ray.train.torch import TorchTrainer

        features, lock = torch.ones(MIB), threading.Lock()
        loop = lambda: lock.acquire() and answer.write_text(str(is_mapped(features)))  # noqa: E731
        TorchTrainer(loop, run_config=RunConfig(storage_path=str(tmp_path))).fit()
        return {"score": 1}

    with cp.guard(share=True, repair=True):
        scores(train)
    assert answer.read_text() == "True"
