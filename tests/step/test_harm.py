"""A trace leaves the program as it found it: its children, threads, stack and tools."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading

import pytest
import torch
from helpers import MIB
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader

import closure_probe as cp
from closure_probe.compat import torch_profiler
from closure_probe.step import open_traces
from closure_probe.step.analysis.allocation_log import AllocationLog

monitoring = getattr(sys, "monitoring", None)


def hooks():
    tools = [monitoring.get_tool(tool) for tool in range(6)] if monitoring else []
    return sys.gettrace(), torch_profiler.is_profiling(), *tools


@pytest.fixture(autouse=True)
def _nothing_is_left():
    before = hooks()
    yield
    assert hooks() == before
    with cp.trace_memory() as trace:
        torch.empty(MIB)
    assert (trace.peak_bytes, trace.lines[0].source) == (4 * MIB, "torch.empty(MIB)")


def test_a_forked_worker_is_untraced_and_can_trace_for_itself():
    outside = hooks()

    def collate(_batch):
        is_untraced = hooks() == outside
        with cp.trace_memory() as own:
            torch.empty(MIB)
        return is_untraced, own.peak_bytes

    loader = DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    with cp.trace_memory() as trace:
        early = torch.empty(MIB)
        assert list(loader) == [(True, 4 * MIB)]
        torch.empty(2 * MIB)
    assert [line.bytes for line in trace.lines[:2]] == [8 * MIB, early.nbytes]


@pytest.mark.filterwarnings("ignore:trace_memory missed", "ignore::DeprecationWarning")
def test_a_child_that_leaves_the_block_is_told_whose_trace_it_was():
    with cp.trace_memory() as trace:
        child = os.fork()
    if not child:
        os._exit("parent" in trace.gaps[0])
    assert (os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), trace.gaps) == (1, ())


def folds_and_nests():
    log = AllocationLog()
    with open_traces.recorded(log):
        for _ in range(3000):
            torch.empty(1)
        assert "cpu" in log.devices
        with cp.trace_memory() as inner:
            torch.empty(MIB)
    assert (inner.peak_bytes, inner.gaps) == (4 * MIB, ())


def in_process(_rank):
    folds_and_nests()


def in_backward_hook():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: folds_and_nests())
    x.backward()


@pytest.mark.parametrize(
    "run",
    [
        record(folds_and_nests),
        lambda: torch.multiprocessing.start_processes(in_process, start_method="fork"),
        lambda: cp.trace_memory(record(folds_and_nests))(),
        in_backward_hook,
    ],
    ids=["record", "multiprocessing", "record inside a trace", "backward hook"],
)
def test_torchs_frames_below_a_trace_do_not_stop_it_folding(run):
    run()


def test_nothing_is_folded_inside_an_operator(monkeypatch):
    monkeypatch.setattr(open_traces, "_SEGMENT_NS", 0)
    layer, log, ends = nn.Identity(), AllocationLog(), []

    def hook(tensor):
        before = log.end_ns
        layer(tensor)
        ends.append(log.end_ns == before)
        return tensor

    x = torch.ones(4, requires_grad=True)
    x.register_hook(hook)
    with open_traces.recorded(log):
        with torch.autograd.graph.saved_tensors_hooks(hook, hook):
            y = x.sin()
        y.sum().backward()
        hook(x)
    assert ends == [True, True, True, False]


def in_thread(work, *args):
    thread = threading.Thread(target=work, args=args)
    thread.start()
    thread.join()


def test_a_trace_that_another_thread_ends():
    trace = cp.trace_memory().__enter__()
    with pytest.warns(RuntimeWarning, match="another thread"):
        in_thread(trace.__exit__, None, None, None)
    assert trace.gaps


def test_a_trace_whose_thread_has_ended_is_whole():
    trace = cp.trace_memory()
    in_thread(lambda: (trace.__enter__(), torch.empty(MIB)))
    trace.__exit__(None, None, None)
    assert (trace.peak_bytes, trace.gaps) == (4 * MIB, ())


def test_a_pools_thread_is_let_go_when_it_wakes():
    trace = cp.trace_memory()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        before = pool.submit(hooks).result()
        pool.submit(trace.__enter__).result()
        with pytest.warns(RuntimeWarning, match="another thread"):
            trace.__exit__(None, None, None)
        assert pool.submit(hooks).result() == before


def test_traces_may_end_in_any_order():
    first, second = cp.trace_memory().__enter__(), cp.trace_memory().__enter__()
    first.__exit__(None, None, None)
    with cp.trace_memory() as third:
        torch.empty(MIB)
    second.__exit__(None, None, None)
    assert [t.peak_bytes // MIB for t in (first, second, third)] == [0, 4, 4]


def test_a_function_with_a_trace_of_its_own_lets_go_of_its_tensors():
    def inner():
        tensor = torch.empty(MIB)
        with cp.trace_memory():
            return tensor.shape

    with cp.trace_memory() as outer:
        inner()
        torch.empty(MIB)
    assert outer.peak_bytes == 4 * MIB


def recurse():
    return recurse()


class Recursive(nn.Module):
    def forward(self, x):
        return self(x + 1)


@pytest.mark.parametrize(
    "overflow", [recurse, lambda: Recursive()(torch.ones(1))], ids=["function", "module"]
)
def test_lines_are_right_after_a_recursion_error(overflow):
    with cp.trace_memory() as trace:
        for _ in range(3):
            with contextlib.suppress(RecursionError):
                overflow()
        torch.empty(MIB)
    assert (trace.lines[0].source, trace.modules, trace.gaps) == ("torch.empty(MIB)", (), ())


@pytest.mark.skipif(bool(monitoring), reason="monitoring has no trace function to lose")
def test_a_trace_function_that_is_taken_away_is_a_gap():
    with pytest.warns(RuntimeWarning, match="wrong line"), cp.trace_memory() as trace:  # noqa: PT031
        sys.settrace(None)
        torch.empty(MIB)
    assert trace.peak_bytes == 4 * MIB


@pytest.mark.skipif(not monitoring, reason="before Python 3.12 a thread has one tracer")
def test_a_debugger_goes_on_inside_the_block():
    def step():
        torch.empty(MIB)

    before, seen = sys.gettrace(), []
    sys.settrace(lambda frame, *_: seen.append(frame.f_code.co_name))
    with cp.trace_memory() as trace:
        step()
    sys.settrace(before)
    assert ("step" in seen, trace.lines[0].source) == (True, "torch.empty(MIB)")


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def rarely(n):
    if n == 19_999:
        return torch.empty(2 * MIB)
    return n


def test_plain_python_is_let_go_and_the_lines_around_it_stay_right(monkeypatch):
    followed, take = [], open_traces.Follower.take_trail
    monkeypatch.setattr(
        open_traces.Follower,
        "take_trail",
        lambda self: followed.append(len(self.trail.places)) or take(self),
    )
    with cp.trace_memory() as trace:
        for n in range(20_000):
            kept = rarely(n)
        fibonacci(22)
        numbers = torch.tensor([n * n for n in range(100_000)])
        torch.empty(MIB)
    assert sum(followed) < 30_000  # of over 400,000 calls, lines and returns
    assert [(line.bytes, line.source[:16]) for line in trace.lines] == [
        (kept.nbytes, "return torch.emp"),
        (4 * MIB, "torch.empty(MIB)"),
        (numbers.nbytes, "numbers = torch."),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only there is Kineto's level within reach")
@pytest.mark.slow
def test_a_trace_prints_nothing_also_after_a_profiler_of_the_users(script):
    done = script("""
        import sys, torch, closure_probe as cp
        with torch.profiler.profile():
            pass
        print("from here", file=sys.stderr, flush=True)
        with cp.trace_memory():
            torch.ones(1)
    """)
    assert done.stderr.endswith("from here\n")


@pytest.mark.slow
def test_a_profiler_after_a_trace_is_not_made_talkative(script):
    done = script("""
        import torch, closure_probe as cp
        with cp.trace_memory():
            pass
        with torch.profiler.profile():
            pass
    """)
    assert "INFO" not in done.stderr


def sparse_embedding():
    table = nn.Embedding(2000, 64, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    table(torch.arange(100)).sum().backward()
    optimizer.step()
    return table.weight.detach()


def closure_optimizer():
    weight = torch.ones(64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=5)

    def closure():
        optimizer.zero_grad()
        (loss := (weight - 3).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return weight.detach()


def frames_with_generators():
    def batches():
        for number in range(6):
            with contextlib.suppress(KeyError):
                yield torch.full((64,), number)

    async def total():
        return sum([await asyncio.sleep(0, each) for each in batches()])

    next(interrupted := batches())
    return asyncio.run(total()) + interrupted.throw(KeyError)


UNUSUAL = {
    "sparse": sparse_embedding,
    "lbfgs": closure_optimizer,
    "generators": frames_with_generators,
    "index with gaps": lambda: torch.ones(4, 4, 4)[:, torch.arange(2), None, torch.arange(2)],
    "complex": lambda: torch.fft.fft(torch.rand(64)).conj().resolve_conj(),
    "quantised": lambda: torch.quantize_per_tensor(
        torch.rand(64), 0.1, 0, torch.qint8
    ).dequantize(),
    "jagged": lambda: nn.Linear(4, 4)(
        torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=torch.jagged)
    ).values(),
    "vmap": lambda: torch.vmap(torch.func.grad(nn.Sigmoid()))(torch.rand(64)),
    "jit": lambda: torch.jit.trace(nn.Linear(4, 4), torch.ones(4))(torch.ones(4)),
    "script": lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4)))(torch.ones(4)),
    "lazy": lambda: nn.LazyLinear(4)(torch.ones(4)),
    "inference": lambda: torch.inference_mode()(nn.Linear(4, 4))(torch.ones(2, 4)),
    "meta": lambda: torch.tensor(nn.Linear(4, 4).to("meta")(torch.ones(4, device="meta")).shape),
    "mkldnn": lambda: torch.rand(8, 8).to_mkldnn().clone().to_dense(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_tensors_and_frames_give_the_same_results(run):
    torch.manual_seed(0)
    expected = run()
    torch.manual_seed(0)
    with cp.trace_memory() as trace:
        result = run()
        last = torch.empty(MIB)
    assert torch.equal(result, expected)
    assert (trace.tensors[0].held_by, trace.tensors[0].bytes) == ("last", last.nbytes)
    assert (trace.lines[0].source, trace.gaps) == ("last = torch.empty(MIB)", ())
