"""`predict_memory`, against real runs at the size that it predicts."""

import pytest
import step_faults
import torch
from helpers import MIB
from resnet import resnet18
from torch import nn

import closure_probe as cp

slow = pytest.mark.slow


def real_peak(make_step, size):
    step = cp.trace_memory(make_step(size))
    step()
    return step.trace.peak_bytes


def training(model, inputs):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def attention(length):
    layer, x = nn.MultiheadAttention(256, 4, batch_first=True), torch.randn(2, length, 256)
    return lambda: layer(x, x, x)[0].sum().backward()


def unrolled(length):
    rnn, x = nn.GRU(32, 64), torch.randn(length, 16, 32)
    return lambda: rnn(x)[0].sum().backward()


def moving_peak(size):
    wide = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024))
    return training(wide, torch.randn(size, 16, 1024))


@pytest.mark.parametrize(
    ("make_step", "size"),
    [
        (lambda size: lambda: torch.ones(MIB), 512),
        (step_faults.mask_indexing, 64),
        pytest.param(step_faults.retained_graph, 128, marks=slow),
        (attention, 1024),
        (unrolled, 128),
        (moving_peak, 512),
        pytest.param(
            lambda size: training(resnet18(), torch.randn(size, 3, 64, 64)), 256, marks=slow
        ),
    ],
    ids=["constant", "linear", "rnn", "quadratic", "longer loop", "moving peak", "resnet"],
)
def test_it_is_right_and_never_runs_more_than_an_eighth(make_step, size, device):
    run = []
    prediction = cp.predict_memory(lambda n: run.append(n) or make_step(n), size)
    assert prediction.reliable, prediction.doubt
    assert max(run) <= size // 8
    assert prediction.peak_bytes == pytest.approx(real_peak(make_step, size), rel=0.05)
    assert ("cuDNN's workspace" in str(prediction)) == (device == "cpu")


def test_the_largest_size_within_a_budget():
    prediction = cp.predict_memory(lambda size: lambda: torch.empty(size, size), 4096)
    assert prediction.largest_size_within(4 * 1000**2) == 1000
    assert prediction.largest_size_within(4 * 1000**2 - 1) == 999
    assert prediction.largest_size_within(0) == 0
    with pytest.raises(cp.ClosureProbeError, match="any size fits"):
        cp.predict_memory(lambda size: lambda: torch.empty(9), 64).largest_size_within("1MB")


@pytest.mark.parametrize(
    "elements",
    [
        lambda n: n**3,
        lambda n: 10**6 + n**3,
        lambda n: 2**n,
        lambda n: n * (1000 if n < 16 else 9000),
        lambda n: 1000 * (n * 7 % 5 + 1),
        lambda n: 0,
    ],
    ids=["cubic", "hidden cubic", "exponential", "jump", "erratic", "nothing"],
)
def test_growth_that_it_cannot_model_is_not_reliable(elements):
    prediction = cp.predict_memory(lambda size: lambda: torch.empty(elements(size)), 512)
    assert not prediction.reliable
    assert "not reliable" in str(prediction)


def test_chosen_sizes_are_run_and_too_few_are_not_reliable():
    state = torch.get_rng_state()
    prediction = cp.predict_memory(lambda size: lambda: torch.rand(size), 1000, sizes=[32, 64])
    assert (prediction.measured, prediction.peak_bytes) == ({32: 128, 64: 256}, 4000)
    assert not prediction.reliable
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_step": None}, "make_step must be a function"),
        ({"make_step": lambda size: size}, "must return the step"),
        ({"size": 0}, "whole number"),
        ({"size": "64"}, "whole number"),
        ({"sizes": [1, 64]}, "from 1 to 63"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cp.predict_memory(**{"make_step": lambda size: print, "size": 64, **arguments})


def test_no_size_is_run_twice():
    sizes = []
    prediction = cp.predict_memory(lambda n: sizes.append(n) or (lambda: torch.ones(n)), 512)
    assert sizes == list(prediction.measured)


@pytest.mark.cuda
@pytest.mark.parametrize("sizes", [None, [1, 2, 3, 4, 5], [4, 6, 8, 12, 16]])
@pytest.mark.parametrize("heads", [1, 12])
def test_rounded_blocks_give_the_right_figure_or_a_doubt(sizes, heads):
    def scores(length):
        q = torch.ones(heads, length, 8, device="cuda", requires_grad=True)
        return lambda: ((q @ q.mT).softmax(-1) @ q).sum().backward()

    prediction = cp.predict_memory(scores, 2000, sizes=sizes)
    is_right = prediction.peak_bytes == pytest.approx(real_peak(scores, 2000), rel=0.05)
    assert (is_right and prediction.reliable) or (sizes and not prediction.reliable)


@pytest.mark.cuda
def test_cudas_random_state_is_kept_and_cudnn_does_not_search(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.cuda.init()
    generator = torch.cuda.default_generators[0]
    searches, state = [], generator.get_state()

    def step():
        generator.manual_seed(len(searches) + 1)
        searches.append(torch.backends.cudnn.benchmark)

    cp.predict_memory(lambda size: step, 64)
    assert torch.equal(state, generator.get_state())
    assert (set(searches), torch.backends.cudnn.benchmark) == ({False}, True)
