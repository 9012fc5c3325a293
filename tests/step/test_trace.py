"""`trace_memory`, on real torch."""

import contextlib
import functools
import gc
import inspect
import itertools
import json
import pickle
import sys
import threading
import time

import pytest
import step_faults
import torch
from helpers import MIB, found
from resnet import resnet18
from torch import nn
from torch.utils.checkpoint import checkpoint

import closure_probe as cp
from closure_probe.step import open_traces
from closure_probe.step.analysis.allocation_log import AllocationLog


def gpus_peak(step):
    gc.collect()
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - start


def traced(step):
    with cp.trace_memory() as trace:
        step()
    return trace


def allocators_peak(step, device="cpu"):
    if device == "cuda":
        return gpus_peak(step)
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def training(model, inputs, run=lambda model, inputs: model(inputs)):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        loss = run(model, inputs).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)


def mlp():
    return nn.Sequential(
        *(m for _ in range(5) for m in (nn.Linear(64, 64), nn.GELU(), nn.Dropout()))
    )


def autocast(model, inputs):
    with torch.autocast(inputs.device.type):
        return model(inputs)


def layer_by_layer(model, x):
    for layer in model[::3]:
        x = torch.relu(x @ layer.weight)
    return x


def padded_inference():
    model, inputs = encoder().eval(), torch.randn(4, 16, 64)
    padding = torch.arange(16) >= torch.tensor([[16], [9], [5], [2]])
    return torch.no_grad()(lambda: model(inputs, src_key_padding_mask=padding))


def unrolled():
    cell, inputs = nn.GRUCell(64, 64), torch.randn(20, 512, 64)

    def run(cell, inputs, state=None):
        for item in inputs:
            state = cell(item, state)
        return state

    return training(cell, inputs, run)


def detached_outputs():
    model, inputs = mlp(), torch.randn(30, 1024, 64)
    return lambda: torch.stack([model(item).detach() for item in inputs]).mean()


HEALTHY = {
    "resnet": lambda: training(resnet18(), torch.randn(4, 3, 64, 64)),
    "transformer": lambda: training(encoder(), torch.randn(16, 64, 64)),
    "autocast": lambda: training(mlp(), torch.randn(4096, 64), autocast),
    "functional": lambda: training(mlp(), torch.randn(4096, 64), layer_by_layer),
    "checkpoint": lambda: training(
        mlp(), torch.randn(4096, 64), lambda m, x: checkpoint(m, x, use_reentrant=False)
    ),
    "reentrant": lambda: training(
        mlp(),
        torch.randn(4096, 64).requires_grad_(),
        lambda m, x: checkpoint(m, x, use_reentrant=True),
    ),
    "padded inference": padded_inference,
    "unrolled": unrolled,
    "detached outputs": detached_outputs,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("make", HEALTHY.values(), ids=HEALTHY)
def test_the_peak_is_the_allocators_and_nothing_changes(make, device):
    if device == "cuda":
        make()()  # a GPU's libraries take their workspaces at the first call

    def outcome(context):
        torch.manual_seed(0)
        step = make()
        with context as trace:
            results = step(), step()
        return trace, [*results, torch.get_rng_state()]

    trace, results = outcome(cp.trace_memory())
    assert all(map(torch.equal, results, outcome(contextlib.nullcontext())[1]))
    step = make()
    assert trace.peak_bytes == pytest.approx(
        allocators_peak(lambda: (step(), step()), device), rel=0.1 if device == "cuda" else 0.01
    )
    assert sum(line.bytes for line in trace.lines) == trace.peak_bytes
    assert all("site-packages" not in line.filename for line in trace.lines)
    assert [finding for finding in trace.findings if not finding.is_choice] == []


@pytest.mark.parametrize(
    ("make", "code", "source"),
    [
        (step_faults.temporaries, "large-temporary", "loss = -(y *"),
        (step_faults.mask_indexing, "mask-indexing", "x[x > 1] *= 0.1"),
        pytest.param(
            step_faults.retained_graph,
            "retained-graph",
            "state = rnn(chunk)[1]",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_fault_is_named_and_its_fix_works(make, code, source, device):
    def run(repaired):
        torch.manual_seed(0)
        step = cp.trace_memory(make(4, repaired=repaired))
        return step(), step.trace

    (result, faulty), (same, repaired) = run(False), run(True)
    blamed = faulty.lines[0]
    assert blamed.source.startswith(source)
    assert found(faulty) == [(code, f"{step_faults.__file__}:{blamed.lineno}")]
    assert (found(repaired), same) == ([], pytest.approx(result))
    saved = faulty.peak_bytes - repaired.peak_bytes
    assert saved > faulty.peak_bytes / 5
    assert faulty.findings[0].saves_bytes == pytest.approx(saved, rel=0.3)


def test_a_state_that_is_carried_across_steps_with_its_graph():
    cell, inputs = nn.GRUCell(64, 64), torch.randn(10, 512, 64)

    def steps(detach, state=None):
        for item in inputs:
            state = cell(item, state)
            state.sum().backward(retain_graph=True)
            state = state.detach() if detach else state

    assert [f.code for f in traced(lambda: steps(False)).findings] == ["retained-graph"]
    assert traced(lambda: steps(True)).findings == ()


def test_lines_and_modules_with_backward_on_its_forward_line(device):
    model = nn.Sequential(nn.Identity(), nn.Embedding(4096, 256))
    with cp.trace_memory() as trace:
        first = inspect.currentframe().f_lineno
        kept = torch.ones(MIB // 2)
        loss = model(torch.tensor([0])).sum()
        loss.backward()
    assert [(line.lineno - first, line.bytes // MIB) for line in trace.lines[:2]] == [
        (2, 4),
        (1, 2),
    ]
    assert trace.lines[0].backward_bytes >= 4 * MIB > kept.nbytes
    assert (trace.modules[0].name, trace.modules[0].bytes // MIB) == ("Sequential[1]", 4)


@pytest.mark.slow
def test_tiny_operators_on_neighbouring_lines_are_told_apart():
    with cp.trace_memory() as trace:
        kept = []
        for _ in range(20_000):
            kept.append(torch.empty(1))
            kept.append(torch.empty(3))
    assert [line.bytes for line in trace.lines] == pytest.approx([240_000, 80_000], rel=0.01)


def test_faults_in_the_modules_that_ran():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.layers = nn.LSTM(8, 8), [nn.Linear(8, 8)]
            weights = list(self.rnn.parameters())[1:]
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)

        def forward(self, x):
            return self.layers[0](self.rnn(x)[0])

    assert sorted(found(traced(lambda: Tagger()(torch.ones(2, 8))))) == [
        ("rnn-flat-weights", "Tagger.rnn"),
        ("unregistered-module", "Tagger.layers"),
    ]


def test_traces_nest_and_the_trace_function_is_put_back(device):
    gc.collect()  # on a GPU, freeing earlier tests' garbage would lower the level
    before = sys.gettrace()
    with cp.trace_memory() as outer:
        kept = torch.ones(MIB)
        with cp.trace_memory() as inner:
            torch.ones(MIB // 4)
        torch.ones(MIB // 2)
        with pytest.raises(cp.ClosureProbeError, match="once its block has ended"):
            str(outer)
    assert (inner.peak_bytes // MIB, outer.peak_bytes // MIB) == (1, 6)
    assert outer.lines[0].bytes == kept.nbytes
    assert sys.gettrace() is before


def test_another_error_passes_through_and_leaves_the_figures():
    with pytest.raises(KeyError) as caught, cp.trace_memory() as trace:
        {}[torch.ones(MIB).numel()]
    assert (caught.value.args, trace.peak_bytes // MIB, trace.failure) == ((MIB,), 4, None)


@pytest.mark.parametrize("outside", [True, False], ids=["around it", "inside it"])
def test_another_profiler_keeps_its_results_and_the_trace_says_what_it_missed(outside):
    profiler, trace = torch.profiler.profile(), cp.trace_memory()
    first, second = (profiler, trace) if outside else (trace, profiler)
    with pytest.warns(RuntimeWarning, match="Another profiler"), first, second:
        torch.ones(8).sum()
    assert "aten::sum" in {event.name for event in profiler.events()}
    assert "Another profiler" in str(trace)
    assert traced(lambda: torch.ones(MIB)).peak_bytes >= 4 * MIB


def test_other_threads_are_left_alone_and_said_to_be_unseen():
    results = []
    thread = threading.Thread(target=lambda: results.append(traced(lambda: torch.ones(MIB))))
    with pytest.warns(RuntimeWarning), cp.trace_memory() as trace:  # noqa: PT031
        thread.start()
        thread.join()
    assert results[0].gaps
    assert (trace.peak_bytes, "other threads" in str(trace)) == (0, True)


def test_under_torch_compile():
    model, inputs = mlp().eval(), torch.randn(4096, 64)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for _ in range(2):
        with cp.trace_memory() as trace:
            result = compiled(inputs)
        assert trace.peak_bytes == pytest.approx(allocators_peak(lambda: model(inputs)), rel=0.01)
    assert torch.equal(result, compiled(inputs))
    assert len(graphs) == 1
    assert trace.lines[0].source == "result = compiled(inputs)"


@pytest.mark.slow
def test_a_long_trace_keeps_its_peak_and_little_else():
    model, deadline = nn.Linear(8, 8), time.monotonic() + 5
    with cp.trace_memory() as trace:
        early = torch.ones(MIB)
        while time.monotonic() < deadline:
            with torch.profiler.record_function("open across segments"):
                model(torch.ones(8)).sum().backward()
        torch.ones(MIB // 2)
    assert [line.bytes // MIB for line in trace.lines[:2]] == [early.nbytes // MIB, 2]
    timeline = trace.devices["cpu"].timeline
    assert len(timeline) <= 1200
    assert max(level for _, level in timeline) == trace.peak_bytes


def test_events_are_folded_away_also_inside_an_optimizers_closure(monkeypatch):
    monkeypatch.setattr(open_traces, "_SEGMENT_NS", 0)
    model = nn.Linear(8, 8)
    optimizer, log = torch.optim.SGD(model.parameters()), AllocationLog()

    def train(model, inputs):
        return model(inputs).sum().backward()

    def library():
        for _ in range(3):
            optimizer.step(functools.partial(train, model, torch.ones(8)))
        return "cpu" in log.devices

    with open_traces.recorded(log):
        assert library()


def test_text_json_and_pickle():
    trace = traced(step_faults.mask_indexing(2))
    assert len(str(trace).splitlines()) <= 40
    assert "x[x > 1] *= 0.1  (in backward)" in str(trace)
    saved = json.loads(json.dumps(trace.to_dict()))
    assert (saved["peak_bytes"], saved["findings"][0]["code"]) == (
        trace.peak_bytes,
        "mask-indexing",
    )
    assert pickle.loads(pickle.dumps(trace)).lines == trace.lines


CAPPED = """
    import pickle, resource, psutil, torch, closure_probe as cp

    def cap():
        torch.set_num_threads(1)
        room = psutil.Process().memory_info().vms + 700 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (room, room))

    def step():
        x = torch.ones(4, 4, 2048, 2048, requires_grad=False)
        x[x > 0] *= 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_a_real_failure_keeps_its_type_and_carries_the_report(script):
    script(f"""{CAPPED}
    cap()
    try:
        with cp.trace_memory() as trace:
            step()
    except RuntimeError as error:
        assert type(error) is RuntimeError and "can't allocate memory" in str(error)
        assert "Memory ran out at" in str(error) and "asked for 2.0 GiB" in str(error)
        report = pickle.loads(pickle.dumps(error)).report
    assert (report.failure.source, report.failure.bytes) == ("x[x > 0] *= 2", 2**31)
    assert [line.bytes // 2**20 for line in report.lines] == [256, 64]
    assert report.findings[0].code == "mask-indexing" and trace.failure == report.failure

    try:
        cp.trace_memory(lambda: bytearray(2**32))()
    except MemoryError as error:
        assert "bytearray(2**32)" in error.report.failure.source
    else:
        raise AssertionError
    """)


@pytest.mark.parametrize(
    ("kind", "budget"),
    [
        pytest.param("function", 0, id="function-offloaded"),
        pytest.param("function", "10MB", id="function-within budget", marks=pytest.mark.slow),
        pytest.param("class", 0, id="class-offloaded", marks=pytest.mark.slow),
        pytest.param("class", "10MB", id="class-within budget"),
    ],
)
@pytest.mark.slow
def test_the_report_reaches_the_driver_from_a_trial(cluster, kind, budget):
    from ray import tune

    def train(config):
        kept = torch.ones(2**20)
        tune.report({"score": kept.sum().item()})
        torch.ones(2**45)

    class Train(tune.Trainable):
        def setup(self, config):
            self.kept = torch.ones(2**20)

        def step(self):
            return {"score": (torch.ones(2**45) if self.iteration else self.kept).sum().item()}

    trainable = cp.probe(train if kind == "function" else Train, budget=budget, trace_memory=True)
    [result] = tune.Tuner(trainable, run_config=tune.RunConfig(verbose=0)).fit()
    assert (result.metrics["score"], isinstance(result.error, RuntimeError)) == (2**20, True)
    assert f"{trainable.__name__}_" in result.path
    assert "asked for 128.0 TiB" in str(result.error)
    report = result.error.cause.report
    assert "torch.ones(2**45)" in report.failure.source
    assert report.lines[0].source.endswith("kept = torch.ones(2**20)")


@pytest.mark.slow
def test_the_fixture(pytester):
    pytester.makepyfile("""
        import pytest, torch

        @pytest.mark.parametrize("budget", ["1MiB", 2**20 - 1])
        def test_step(memory_budget, budget):
            with memory_budget(budget):
                torch.empty(2**18)
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*1,048,576 B is over the budget of 1,048,575 B*", "*torch.empty(2**18)"]
    )
