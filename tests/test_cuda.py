"""Offloading CUDA tensors. What needs a GPU is marked, and the logic around it runs anywhere."""

import warnings

import pytest
import ray
import torch
from helpers import MIB, found, measured, parcel_of, scores
from ray import tune
from ray.tune.trainable import wrap_function

import closure_probe as cp
from closure_probe.cluster import trainables
from closure_probe.compat import ray_core


def with_resources(resources):
    return wrap_function(tune.with_resources(lambda config: 0, resources))


@pytest.mark.parametrize(
    ("cls", "per_trial", "expected"),
    [
        (wrap_function(lambda config: 0), None, 0),
        (wrap_function(lambda config: 0), {"cpu": 1, "gpu": 0.5}, 0.5),
        (with_resources({"gpu": 1}), None, 1),
        (with_resources({"cpu": 1}), None, 0),
        (with_resources(tune.PlacementGroupFactory([{"CPU": 1}, {"GPU": 1}])), None, 0),
        (with_resources(lambda config: {"gpu": 1}), None, None),
        (tune.with_resources(type("T", (tune.Trainable,), {}), {"gpu": 2}), None, 2),
        (type("T", (tune.Trainable,), {}), None, 0),
    ],
)
def test_the_gpus_of_a_trial_where_they_are_known(cls, per_trial, expected):
    assert trainables.gpus_per_trial(cls, per_trial) == expected


@pytest.mark.cuda
def test_measuring_copies_nothing_and_packing_copies_each_storage_once():
    model = torch.nn.Linear(2048, 2048).cuda()
    held = model, model.state_dict()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile() as profiler:
        report = cp.measure(lambda config: held)
    assert not [event for event in profiler.events() if "Memcpy" in event.name]
    assert parcel_of(held).nbytes < 16.1 * MIB
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert found(report, "cuda-tensor") == ["held"]
    measured(held)


@pytest.mark.cuda
def test_tensors_and_a_flat_rnn_arrive_on_the_trials_own_gpu(cluster):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    rnn, x = torch.nn.LSTM(256, 256, 2, bidirectional=True).to(last), torch.ones(5, 2, 256).to(last)
    assert found(cp.measure(lambda config: rnn), "rnn-flat-weights") == ["rnn"]
    assert parcel_of(rnn).nbytes < sum(p.nbytes for p in rnn.parameters()) * 1.02

    def train(config):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*contiguous chunk")
            return {"score": (str(x.device), rnn(x)[0].sum().item())}

    with cp.guard(0):
        [score] = scores(tune.with_resources(train, {"gpu": 1}))
    assert score == ("cuda:0", pytest.approx(rnn(x)[0].sum().item(), rel=1e-3))


HIDING = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}}


@pytest.mark.cuda
def test_a_task_without_gpus_is_refused_only_where_ray_hides_them(cluster):
    weights = torch.ones(4).cuda()
    with cp.guard(0):
        with pytest.raises(cp.ClosureProbeError, match=r"no GPU for weights.*num_gpus=1") as caught:
            ray.remote(runtime_env=HIDING)(lambda: weights).remote()
        assert "with_resources" not in str(caught.value)
        if not ray_core.hides_unassigned_gpus():
            assert ray.get(ray.remote(lambda: str(weights.device)).remote()) == "cuda:0"


@pytest.mark.cuda
def test_a_run_without_gpus_is_refused_before_it_starts(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "1")
    weights = torch.ones(4).cuda()
    with cp.guard(0), pytest.raises(cp.ClosureProbeError, match="no GPU for weights"):
        tune.run(lambda config: weights)


@pytest.mark.cuda
def test_a_worker_that_turns_out_to_have_no_gpu_names_the_tensor(cluster):
    weights = torch.ones(4).cuda()
    task = ray.remote(runtime_env={"env_vars": {"CUDA_VISIBLE_DEVICES": ""}})(lambda: len(weights))
    with cp.guard(0), pytest.raises(Exception, match="no GPU for weights"):
        ray.get(task.remote())


@pytest.mark.cuda
def test_the_log_says_what_is_staged_and_what_a_workers_gpu_needs(cluster, caplog):
    net = torch.nn.Linear(1024, 1024, bias=False).cuda()
    both = net, net.state_dict()

    def allocated():
        return both and torch.cuda.memory_allocated()

    with cp.guard(0):
        assert ray.get(ray.remote(num_gpus=1)(allocated).remote()) == 8 * MIB
    assert "4.0 MiB came from GPUs" in caplog.text
    assert "takes 8.0 MiB on each worker's GPU" in caplog.text


@pytest.mark.cuda
@pytest.mark.slow
def test_two_trials_with_half_a_gpu_each(cluster):
    weights = torch.ones(MIB).cuda()

    def train(config):
        return {"score": weights.add_(config["step"]).mean().item()}

    with cp.guard(0):
        space = {"step": tune.grid_search([1, 2])}
        assert scores(tune.with_resources(train, {"gpu": 0.5}), config=space) == [2, 3]
