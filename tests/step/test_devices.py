"""Tracing, where a GPU differs from the CPU: its allocator, its threads and its errors."""

import contextlib
import gc
import threading

import pytest
import step_faults
import torch
from helpers import MIB, found
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import closure_probe as cp
from closure_probe.step import open_traces

cuda = pytest.mark.cuda
hardware = pytest.mark.hardware


@contextlib.contextmanager
def checked_trace():
    """A trace whose peak has to be the GPU allocator's own."""
    gc.collect()
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with cp.trace_memory() as trace:
        yield trace
    assert trace.peak_bytes == torch.cuda.max_memory_allocated() - start
    assert trace.gaps == ()


ACTIONS = st.tuples(st.sampled_from(["new", "new", "drop", "clear", "train"]), st.integers(1, 6))


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=1, max_size=12), st.booleans())
def test_the_lines_add_up_to_the_allocators_peak(device, actions, has_many_segments):
    """Each action is a module's call, where a segment may end. Frees lie outside any operator."""
    kept, level, peak = [], 0, 0

    class Act(nn.Module):
        def forward(self, action, number):
            if action == "new":
                kept.append(torch.empty(number * 100_000, dtype=torch.uint8))
            elif action == "train":
                torch.ones(number * 100, requires_grad=True).exp().sum().backward()
            else:
                del kept[-number if action == "drop" else 0 :]

    act = Act()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_traces, "_SEGMENT_NS", 0 if has_many_segments else 10**12)
        with checked_trace() if device == "cuda" else cp.trace_memory() as trace:
            for action in actions:
                act(*action)
                level = sum(tensor.nbytes for tensor in kept)
                peak = max(peak, level)
    assert sum(line.bytes for line in trace.lines) == trace.peak_bytes
    assert trace.peak_bytes == pytest.approx(peak, abs=20_000)


@cuda
def test_freeing_older_tensors_lowers_the_level():
    older = [torch.empty(4 * MIB, device="cuda")]
    with checked_trace() as trace:
        older.clear()
        torch.empty(5 * MIB, device="cuda")
    assert trace.peak_bytes == pytest.approx(4 * MIB, abs=MIB)


@cuda
@pytest.mark.parametrize(
    "make",
    [
        step_faults.temporaries,
        step_faults.mask_indexing,
        pytest.param(step_faults.retained_graph, marks=pytest.mark.long),
    ],
)
def test_the_peak_of_a_step(make):
    with torch.device("cuda"):
        step = make(8)
    step()
    with checked_trace() as trace:
        step()
    assert trace.lines[0].filename == step_faults.__file__


def test_a_second_order_pass_blames_the_line_that_made_its_graph(device):
    x = torch.ones(MIB, requires_grad=True)
    for _ in range(2):  # the threads' sequence numbers overlap differently each time
        with cp.trace_memory() as trace:
            unrelated = [x[:1] * 2 for _ in range(2000)]
            y = x.sin().sum()
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            slope.sum().backward()
        blamed = {line.source.split(" =")[0] for line in trace.lines if line.bytes >= 4 * MIB}
        assert ("(slope,)" in blamed, "unrelated" in blamed) == (True, False)
        del unrelated


def run_out(step):
    with pytest.raises(RuntimeError) as caught, cp.trace_memory():
        step()
    return caught.value.report


@cuda
def test_the_failure_has_the_tensors_size_and_what_was_unused(simulated):
    def step():
        kept = torch.empty(3 * MIB, device="cuda:1", dtype=torch.uint8)
        return kept, torch.empty(18 * MIB + 512, device="cuda:1", dtype=torch.uint8)

    simulated.set_capacity(21 * MIB)
    report = run_out(step)
    assert (report.failure.bytes, report.lines[0].bytes) == (18 * MIB + 512, 3 * MIB)
    assert report.devices["cuda:1"].unused_bytes == 17 * MIB
    assert "Another 17.0 MiB was reserved and unused" in str(report)
    assert "expandable_segments" not in str(report)


@cuda
def test_fragmentation(simulated, monkeypatch):
    def step():
        pieces = [torch.empty(MIB, device="cuda:1") for _ in range(10)]
        del pieces[::2]
        torch.empty(3 * MIB, device="cuda:1")

    simulated.set_capacity(40 * MIB)
    assert "expandable_segments:True" in run_out(step).findings[0].fix
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments : True")
    gc.collect()
    assert found(run_out(step), "fragmentation") == []


@cuda
def test_room_for_a_tensor_and_not_for_its_segment_is_no_fragmentation(simulated):
    simulated.set_capacity(50 * MIB)
    held = torch.empty(10 * MIB, device="cuda:1")
    assert found(run_out(lambda: torch.empty_like(held[:MIB])), "fragmentation") == []


@pytest.mark.parametrize(
    "later", [RuntimeError("CUDA error: out of memory"), torch.OutOfMemoryError("by hand")]
)
def test_a_shortage_that_was_recovered_from_is_forgotten(device, later):
    def step():
        with contextlib.suppress(RuntimeError):
            torch.empty(2**45)
        kept = torch.empty(MIB)
        raise type(later)(f"{later} beside {kept.shape}")

    report = run_out(step)
    assert (report.failure.source[:5], report.failure.bytes) == ("raise", 0)
    if device == "cuda":
        assert report.lines[0].source == "kept = torch.empty(MIB)"


@pytest.mark.parametrize(
    ("error", "device"),
    [
        (torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2 GiB. GPU 1"), "cuda:1"),
        (torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2 GiB. GPU 0"), "xpu:0"),
        (RuntimeError("MPS backend out of memory. Tried to allocate 2.00 GB on"), "mps:0"),
        (torch.OutOfMemoryError("Allocation on device"), "cuda:0"),
        (RuntimeError("std::bad_alloc"), "cpu"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "cuda:0"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "cuda:0"),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "cuda:0"),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), "cuda:0"),
    ],
)
def test_the_device_of_an_error_that_the_profiler_did_not_see(error, device):
    def step():
        raise error

    assert next(iter(run_out(step).devices)) == device


@cuda
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_silent_allocator_is_a_gap(simulated, is_kept):
    torch.empty(8 * MIB, device="cuda")  # so that the allocator's own peak does not move
    simulated.set_silent(True)
    with pytest.warns(RuntimeWarning, match="cuda:0.*reported none"), cp.trace_memory():
        kept = torch.empty(MIB, device="cuda") if is_kept else torch.empty(MIB, device="cuda").shape
    del kept


@cuda
def test_a_gpu_that_the_block_leaves_alone_is_no_gap():
    held = torch.ones(MIB, device="cuda")[:8].clone()
    with cp.trace_memory() as trace:
        torch.cuda.reset_peak_memory_stats()
        torch.empty(0), torch.ones(MIB)
    assert (trace.gaps, list(trace.devices), len(held)) == ((), ["cpu"], 8)


@cuda
def test_another_threads_memory_on_the_gpu_is_a_gap():
    kept = []
    thread = threading.Thread(target=lambda: kept.append(torch.empty(MIB, device="cuda")))
    with pytest.warns(RuntimeWarning, match="another thread"), cp.trace_memory():  # noqa: PT031
        kept.append(torch.empty(8, device="cuda"))
        thread.start()
        thread.join()
        kept.append(torch.empty(8, device="cuda"))


def trained(net, inputs, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(net.parameters())
    outputs = net(inputs)
    (outputs[0] if type(outputs) is tuple else outputs).float().sum().backward()
    optimizer.step()


def cudnn_rnn():
    trained(nn.LSTM(64, 256, 2).cuda(), torch.ones(50, 32, 64).cuda())


def cudnn_search():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        trained(nn.Conv2d(16, 32, 3).cuda(), torch.ones(8, 16, 65, 65).cuda())


def adam(**options):
    net = nn.Linear(512, 512).cuda()
    trained(net, torch.ones(8, 512).cuda(), torch.optim.Adam(net.parameters(), **options))


def autocast():
    with torch.autocast("cuda"):
        trained(nn.Linear(512, 512).cuda(), torch.ones(256, 512).cuda())


def pinned_memory():
    torch.ones(MIB).pin_memory().cuda(non_blocking=True).sum().item()


def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        part = torch.ones(MIB, device="cuda")
    torch.cuda.synchronize()
    part.record_stream(torch.cuda.current_stream())
    (part * 2).sum().item()


ON_HARDWARE = {f.__name__: f for f in (cudnn_rnn, autocast, pinned_memory, side_stream)}
ON_HARDWARE |= {"fused": lambda: adam(fused=True), "capturable": lambda: adam(capturable=True)}


@cuda
@hardware
@pytest.mark.parametrize("step", ON_HARDWARE.values(), ids=ON_HARDWARE)
def test_the_peak_of_what_only_hardware_has(step):
    with checked_trace() as trace:
        step()
    assert trace.lines[0].filename == __file__


@cuda
@hardware
def test_cudnns_search_workspace_is_traced_and_not_predicted():
    def make_step(batch):
        net, images = nn.Conv2d(16, 32, 3).cuda(), torch.ones(batch, 16, 64, 64).cuda()
        return lambda: trained(net, images)

    with cp.trace_memory() as searched:
        cudnn_search()  # it resets the allocator's own peak, which so cannot be compared
    assert (searched.gaps, searched.failure) == ((), None)
    plain = cp.predict_memory(make_step, 512)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert cp.predict_memory(make_step, 512).peak_bytes == pytest.approx(plain.peak_bytes, 0.05)


@cuda
@hardware
def test_cuda_malloc_async(script):
    source = """
        import pytest, torch, closure_probe as cp
        with pytest.warns(RuntimeWarning, match="cudaMallocAsync"), cp.trace_memory():
            torch.empty(2**20, device="cuda")
        with pytest.raises(torch.OutOfMemoryError) as caught, cp.trace_memory():
            torch.empty(2**40, device="cuda")
        assert list(caught.value.report.devices)[0] == "cuda:0"
    """
    script(source, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
