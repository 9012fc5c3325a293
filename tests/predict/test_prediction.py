"""`predict_memory`, against real runs at the size that it predicts."""

import math
import pickle

import numpy as np
import pytest
import step_faults
import torch
from helpers import MIB
from resnet import resnet18
from torch import nn

import closure_probe as cp

slow, long = pytest.mark.slow, pytest.mark.long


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
        pytest.param(step_faults.mask_indexing, 64, marks=long),
        pytest.param(step_faults.retained_graph, 128, marks=long),
        (attention, 1024),
        pytest.param(unrolled, 128, marks=long),
        pytest.param(moving_peak, 512, marks=slow),
        pytest.param(
            lambda size: training(resnet18(), torch.randn(size, 3, 64, 64)), 256, marks=long
        ),
    ],
    ids=["constant", "linear", "rnn", "quadratic", "longer loop", "moving peak", "resnet"],
)
def test_it_is_right_and_runs_only_what_is_safe(make_step, size, device):
    run = []
    prediction = cp.predict_memory(lambda n: run.append(n) or make_step(n), size)
    assert prediction.reliable, prediction.doubt
    assert max(run) < size
    assert max(prediction.measured.values()) <= 1.05 * max(256 * MIB, prediction.total_bytes / 8)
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
        lambda n: 1000 * (n * 7 % 5 + 1),
        lambda n: 0,
    ],
    ids=["cubic", "hidden cubic", "exponential", "erratic", "nothing"],
)
def test_growth_that_it_cannot_model_is_not_reliable(elements):
    prediction = cp.predict_memory(lambda size: lambda: torch.empty(elements(size)), 512)
    assert not prediction.reliable
    assert "not reliable" in str(prediction)


def in_pieces(split):
    def make_step(batch):
        model, inputs = nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.rand(batch, 256, 64)
        return lambda: [model(piece).mean().backward() for piece in split(inputs)]

    return make_step


@pytest.mark.parametrize(
    "make_step",
    [
        in_pieces(lambda inputs: inputs.chunk(4)),
        in_pieces(lambda inputs: inputs.split(12)),
        lambda size: lambda: torch.empty(size * (1000 if size < 32 else 9000)),
        lambda size: lambda: torch.ones(size * 1000).view(size // 16, 16, 1000),
    ],
    ids=["larger pieces", "more pieces", "jump", "multiples of 16"],
)
def test_what_small_runs_alone_would_get_wrong(make_step):
    prediction = cp.predict_memory(make_step, 128)
    assert prediction.reliable, prediction.doubt
    assert prediction.peak_bytes == pytest.approx(real_peak(make_step, 128), rel=0.02)


def test_micro_batches_beside_weights_that_allow_no_larger_run_are_doubted():
    def make_step(batch):
        weights, inputs = torch.empty(80 * MIB), torch.empty(batch, 1)
        return lambda: [torch.empty(len(part), MIB).ndim + weights.ndim for part in inputs.chunk(4)]

    prediction = cp.predict_memory(make_step, 64)
    assert max(prediction.measured) == 8
    assert "unevenly" in prediction.doubt


def test_a_further_run_that_fails_is_a_doubt():
    prediction = cp.predict_memory(lambda n: lambda: torch.ones(n).view(min(n, 100)), 1024)
    assert "a run near size 896 raised RuntimeError" in prediction.doubt


def test_shapes_that_depend_on_data_need_a_larger_run():
    def make_step(size):
        return lambda: torch.arange(size * 100).remainder(2).nonzero()

    assert cp.predict_memory(make_step, 512).reliable
    assert "depend on its data" in cp.predict_memory(make_step, 512, sizes=range(2, 7)).doubt


def test_if_all_sizes_are_refused_the_error_names_them():
    with pytest.raises(cp.ClosureProbeError, match=r"tried: 2, .*sizes=.*is invalid"):
        cp.predict_memory(lambda size: lambda: torch.ones(size).view(77), 100)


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
        ({"size": (1, 4)}, "not all tiny"),
        ({"size": (64, 0)}, "whole number"),
        ({"size": (8, 64), "sizes": [2, 4]}, "tuples of 2"),
        ({"size": (8, 64), "sizes": [(2, 8), (4, 8)]}, "in position 1, or only 64"),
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


def real_total(make_step, size):
    with cp.trace_memory() as trace:
        step = make_step(size)
        step()
        step()
    return trace


def mlp(batch, model=None):
    model = model or nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(256, 256), nn.GELU())))
    return training(model, torch.randn(batch, 8, 256))


def language_model(size):
    batch, length = size
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(1200, 16), layer, nn.Linear(16, 1200))
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(1200, (batch, length))

    def step():
        logits = model(ids)[:, :-1].flatten(0, 1)
        nn.functional.cross_entropy(logits, ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(
    ("make_step", "size"),
    [(mlp, 16), (mlp, 256), (language_model, (24, 128)), (language_model, (1, 512))],
    ids=["optimizer", "activations", "batch and length", "one long sequence"],
)
@pytest.mark.slow
def test_the_total_and_its_parts_are_those_of_a_real_run(make_step, size, device):
    prediction, real = cp.predict_memory(make_step, size), real_total(make_step, size)
    assert prediction.reliable or device == "cuda", prediction.doubt
    # CUDA's allocator hands out a cached block whole if it is up to 1 MiB too large.
    about = {"abs": real.peak_bytes * 0.05 + MIB if device == "cuda" else real.peak_bytes * 0.01}
    assert prediction.total_bytes == pytest.approx(real.peak_bytes, **about)
    assert prediction.parts == pytest.approx(
        dict.fromkeys(prediction.parts, 0) | real.parts, **about
    )
    assert sum(prediction.parts.values()) == prediction.total_bytes
    assert sum(line.bytes for line in prediction.lines) == prediction.total_bytes
    assert math.prod(prediction.tensors[0].shape) == math.prod(real.tensors[0].shape)
    assert prediction.modules[0].name == real.modules[0].name or size == 16
    assert {f.code for f in prediction.findings} == {f.code for f in real.findings}
    assert prediction.fits(prediction.total_bytes) > prediction.fits(prediction.total_bytes - 1)


@pytest.mark.parametrize(
    ("make_step", "size", "with_first"),
    [(mlp, 256, int), (language_model, (24, 128), lambda batch: (batch, 128))],
    ids=["batch", "batch and length"],
)
@pytest.mark.slow
def test_the_largest_size_really_fits(make_step, size, with_first, device):
    largest = cp.predict_memory(make_step, size).largest_size_within("40MiB")
    assert 35 * MIB < real_total(make_step, with_first(largest)).peak_bytes <= 40 * MIB


def test_a_model_and_an_optimizer_from_before_make_step_count(device):
    model = nn.Sequential(nn.Linear(256, 1024), nn.Linear(1024, 256))
    optimizer, unrelated = torch.optim.Adam(model.parameters()), nn.Linear(1024, 1024)

    def make_step(batch):
        inputs = torch.randn(batch, 256)

        def step():
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()

        return step

    parts, weights = cp.predict_memory(make_step, 64).parts, 4 * (2 * 256 * 1024 + 1280)
    expected = [weights, weights, 2 * weights, 64 * 1024]
    assert list(parts.values())[:4] == pytest.approx(expected, rel=0.01)
    assert unrelated.weight.nbytes > weights


def test_inputs_that_numpy_made_count_and_grow():
    def make_step(batch):
        inputs = torch.from_numpy(np.ones((batch, 1000), np.float32))
        return lambda: inputs.sum()

    assert cp.predict_memory(make_step, 512).parts["inputs"] == 512 * 4000


def test_weights_in_a_mapped_file_count_once(tmp_path):
    torch.save(nn.Linear(512, 512).state_dict(), tmp_path / "weights.pt")

    def make_step(batch):
        model = nn.Linear(512, 512, device="meta")
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
        return torch.no_grad()(lambda: model(torch.ones(batch, 512)))

    prediction = cp.predict_memory(make_step, 64)
    assert prediction.parts["weights"] == pytest.approx(MIB, rel=0.01)
    assert prediction.total_bytes == pytest.approx(1.25 * MIB, rel=0.01)


def test_a_step_that_can_be_called_only_once():
    def make_step(size):
        loss = torch.ones(size, 100, requires_grad=True).exp().sum()
        return loss.backward

    prediction = cp.predict_memory(make_step, 512)
    assert prediction.reliable
    assert prediction.peak_bytes == pytest.approx(512 * 400, rel=0.01)


def leaking(size):
    kept = []
    return lambda: kept.append(torch.empty(size, 100))


@pytest.mark.parametrize(
    ("make_step", "size", "doubt"),
    [
        (leaking, 512, "the second step keeps another 200.0 KiB"),
        (lambda size: lambda: torch.empty(sum(size), 100), (64, 512), "do not simply multiply"),
        (lambda size: lambda: torch.empty(size[0] ** 3, size[1]), (512, 8), "smaller runs give"),
    ],
    ids=["leak", "sum of the axes", "cubic axis"],
)
def test_a_total_that_cannot_be_trusted_says_why(make_step, size, doubt):
    assert doubt in cp.predict_memory(make_step, size).doubt


def test_chosen_tuples_are_recombined_and_a_short_axis_is_run_as_it_is():
    def make_step(size):
        return lambda: torch.empty(size)

    chosen = cp.predict_memory(make_step, (64, 700), sizes=[(n, 7 * n) for n in range(2, 7)])
    assert {length for _, length in chosen.measured} == {14, 21, 28, 35, 42}
    assert (chosen.total_bytes, chosen.reliable) == (64 * 700 * 4, True)
    short = cp.predict_memory(make_step, (512, 3))
    assert ({side for _, side in short.measured}, short.total_bytes) == ({3}, 512 * 3 * 4)


def test_it_shows_itself_and_survives_pickling():
    prediction = cp.predict_memory(language_model, (64, 512))
    assert "[large-logits" in str(prediction)
    assert "over a vocabulary of 1,200" in prediction._repr_html_()
    again = pickle.loads(pickle.dumps(prediction))
    assert (again, str(again)) == (prediction, str(prediction))
    assert again.largest_size_within("1GiB") == prediction.largest_size_within("1GiB") > 0


@pytest.mark.parametrize("target", [5.0, pytest.param(float("inf"), marks=pytest.mark.slow)])
def test_a_grad_scaler_that_skips_steps(target):
    def make_step(size):
        net, scaler = nn.Linear(256, 256), torch.amp.GradScaler("cpu")
        optimizer, x = torch.optim.Adam(net.parameters()), torch.ones(size, 256)

        def step():
            scaler.scale((net(x).half().mean() - target).float().square()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    prediction = cp.predict_memory(make_step, 32)
    assert prediction.reliable == (target == 5), prediction.doubt
    assert prediction.parts["optimizer"] >= 2 * 256 * 256 * 4 or "GradScaler" in prediction.doubt
