"""CUDA. What needs a GPU is marked, and the device logic around it runs anywhere."""

import dataclasses
import pickle
import warnings

import pytest
import ray
import step_faults
import torch
from helpers import MIB, found, measured, scores
from ray import tune
from ray.cloudpickle import Pickler
from ray.tune.trainable import wrap_function

import closure_probe as cp
from closure_probe.cluster import envelope, gpus, payload
from closure_probe.compat.torch_profiler import Allocation
from closure_probe.report.examination import examine
from closure_probe.report.wording import TRAINABLE
from closure_probe.step import shortages
from closure_probe.step.ledger import Account, Event
from closure_probe.submission.decision import Offload
from closure_probe.submission.route import Route
from closure_probe.submission.settings import Settings
from closure_probe.transport.packer import pack

ON_CUDA = cp.Finding("cuda-tensor", "self.model", "It is on cuda:0.", "Move it to the CPU.")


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
    assert gpus.per_trial(cls, per_trial) == expected


def test_only_a_trial_that_is_known_to_have_no_gpu_is_refused():
    report = dataclasses.replace(cp.measure(print), findings=(ON_CUDA,))
    gpus.check_gpus(None, report)
    gpus.check_gpus(0.5, report)
    gpus.check_gpus(0, cp.measure(print))
    with pytest.raises(cp.ClosureProbeError, match=r"no GPU for self\.model\. Move it"):
        gpus.check_gpus(0, report)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_worker_without_a_gpu_names_the_tensor(cluster, monkeypatch):
    parcel = pack(torch.ones(4), Pickler)
    from_a_gpu = parcel._replace(slots=[slot._replace(gpu=1) for slot in parcel.slots])
    monkeypatch.setattr(envelope, "pack", lambda *args: from_a_gpu)
    report = dataclasses.replace(cp.measure(len), findings=(ON_CUDA,))
    stored = payload.Payload(
        Offload(Settings(), examine(len)._replace(report=report), Route("task", TRAINABLE))
    )
    stored.put(None, pins_refs=False)
    ticket = stored.ticket(copy_on_write=True)
    with pytest.raises(RuntimeError, match=r"no GPU for self\.model"):
        ray.get(ray.remote(lambda: pickle.loads(ticket)).remote())


def test_a_gpus_peak_counts_frees_of_older_blocks():
    changes = [(1, 100, 1100), (9, -600, 500), (2, 800, 1300), (1, -100, 1200)]
    allocations = [Allocation(0, "cuda:0", *change, None, ()) for change in changes]
    account = Account(allocations[0], keeps_history=False)
    account.enter([(Event(0, allocation, None, False, 0), 0) for allocation in allocations])
    assert (account.baseline, account.peak) == (1000, 300)
    assert [block.size for block in account.at_peak] == [100, 800]


def test_cudas_out_of_memory_message_is_understood():
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 5.62 GiB. GPU 1 has ...")
    assert shortages.is_shortage(error)
    assert (shortages.asked_bytes(error), shortages.device_of(error)) == (6034429050, "cuda:1")


@pytest.mark.cuda
def test_measuring_copies_nothing_and_packing_copies_each_storage_once():
    model = torch.nn.Linear(2048, 2048).cuda()
    held = model, model.state_dict()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile() as profiler:
        report = cp.measure(lambda config: held)
    assert not [event for event in profiler.events() if "Memcpy" in event.name]
    assert pack(held, Pickler).nbytes < 16.1 * MIB
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert found(report, "cuda-tensor") == ["held"]
    measured(held)


@pytest.mark.cuda
def test_tensors_and_a_flat_rnn_arrive_on_the_trials_own_gpu(cluster):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    rnn, x = torch.nn.LSTM(256, 256, 2, bidirectional=True).to(last), torch.ones(5, 2, 256).to(last)
    assert found(cp.measure(lambda config: rnn), "rnn-flat-weights") == ["rnn"]
    assert pack(rnn, Pickler).nbytes < sum(p.nbytes for p in rnn.parameters()) * 1.02

    def train(config):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*contiguous chunk")
            return {"score": (str(x.device), rnn(x)[0].sum().item())}

    with cp.guard(0):
        [score] = scores(tune.with_resources(train, {"gpu": 1}))
    assert score == ("cuda:0", pytest.approx(rnn(x)[0].sum().item(), rel=1e-3))


@pytest.mark.cuda
def test_a_run_without_gpus_is_refused_before_it_starts(cluster):
    weights = torch.ones(4).cuda()
    with cp.guard(0), pytest.raises(cp.ClosureProbeError, match="no GPU for weights"):
        tune.run(lambda config: weights)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "make", [step_faults.temporaries, step_faults.mask_indexing, step_faults.retained_graph]
)
def test_the_traced_peak_is_max_memory_allocated(make):
    with torch.device("cuda"):
        step = make(32)
    step()
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with cp.trace_memory() as trace:
        step()
    assert trace.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated() - start, rel=0.01)
    assert trace.lines[0].filename == step_faults.__file__


@pytest.mark.cuda
def test_running_out_on_a_gpu():
    with pytest.raises(torch.OutOfMemoryError) as caught, cp.trace_memory():  # noqa: PT012
        kept = torch.ones(MIB, device="cuda")
        torch.empty(2**40, device=kept.device)
    assert "torch.empty(2**40" in caught.value.report.failure.source
    assert caught.value.report.lines[0].bytes == 4 * MIB
