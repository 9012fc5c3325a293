"""A traced trial is followed only in windows. Its peak is exact all the same."""

import contextlib
import os
import random
import sys
import threading
import time

import pytest
import torch
from helpers import MIB
from torch import nn

import closure_probe as cp
from closure_probe.compat import torch_profiler
from closure_probe.step import open_traces
from closure_probe.step.recording import windows
from closure_probe.step.trials import Tracer


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(windows, "_WORK", 400)
    monkeypatch.setattr(windows, "_MOST_WORK", 3000)
    monkeypatch.setattr(open_traces, "_SEGMENT_NS", 10**6)
    monkeypatch.setattr(open_traces, "_CHECK_SECONDS", 0.002)
    before = threading.active_count(), sys.gettrace(), torch.cuda.reset_peak_memory_stats
    yield
    assert (threading.active_count(), sys.gettrace(), torch.cuda.reset_peak_memory_stats) == before
    assert not torch_profiler.is_profiling()


def as_trial(*calls):
    tracer = Tracer(None)
    for call in calls:
        with tracer():
            call()
    return tracer.outcome().trace


def training(steps, after_step=lambda step: None):
    def train():
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        for step in range(1, steps + 1):
            model(torch.rand(8, 16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
        return model[0].weight.detach()

    return train


@pytest.mark.parametrize("seed", range(int(os.getenv("SEEDS", "4"))))
def test_the_peak_and_the_results_are_those_of_a_whole_trace(seed, device):
    def program():
        draw, kept = random.Random(seed), []
        torch.manual_seed(seed)

        def act(_step):
            kept.append(torch.empty(draw.randrange(1, 2000) * 128))
            del kept[: draw.choice([0, 0, 0, 1, 3])]
            if device == "cuda" and seed % 2 and draw.random() < 0.3:
                torch.cuda.reset_peak_memory_stats()

        results.append(training(80, act)())

    results = []
    if device == "cuda" and seed % 4 < 2:
        torch.cuda.reset_peak_memory_stats()  # so that the counters will do
    elif device == "cuda":
        torch.empty(64 * MIB)
    trial = as_trial(program)
    with cp.trace_memory() as whole:
        program()
    assert (trial.peak_bytes, trial.gaps) == (whole.peak_bytes, ())
    assert torch.equal(*results)


def test_a_peak_between_windows_is_followed_when_it_comes_again(device):
    def evaluate(step):
        if step % 100 == 0:
            torch.empty(MIB)
            time.sleep(0.01)

    once, again = (as_trial(training(steps, evaluate)) for steps in (120, 320))
    assert once.peak_bytes == again.peak_bytes > 4 * MIB
    assert "came between the windows" in str(once)
    assert (again.lines[0].source, "came between" in str(again)) == ("torch.empty(MIB)", False)


def test_the_first_evaluation_is_followed():
    def evaluate(step):
        if step == 100:
            with torch.no_grad():
                for _ in range(30):
                    time.sleep(0.003)
                torch.empty(MIB)

    assert as_trial(training(101, evaluate)).lines[0].source == "torch.empty(MIB)"


def test_running_out_between_windows_is_explained(device):
    history = []

    def keep(step):
        history.append(torch.empty(2**14))
        if step == 60:
            torch.empty(2**45)

    with pytest.raises(RuntimeError, match="history holds") as caught:
        as_trial(training(60, keep))
    assert caught.value.report.failure.source == "torch.empty(2**45)"
    assert sum(line.bytes for line in caught.value.report.lines) > 60 * 2**16


def test_a_leak_is_found_with_all_that_it_has_gained_between_windows(device):
    history = []
    trace = as_trial(training(100, lambda _: history.append(torch.empty(2**17))))
    [finding] = trace.findings
    assert (finding.code, "Each pass adds 512.0 KiB" in finding.message) == ("piled-up", True)
    assert finding.saves_bytes == pytest.approx(sum(line.bytes for line in trace.lines), rel=0.2)


def test_a_loop_without_calls_or_steps_is_still_checked(monkeypatch):
    lengths, stop = [], torch_profiler.stop_bare

    def counting(*args):
        lengths.append(len((segment := stop(*args)).on_cpu))
        return segment

    def add():
        x = torch.ones(1)
        for _ in range(30_000):
            x + x

    monkeypatch.setattr(torch_profiler, "stop_bare", counting)
    as_trial(add)
    assert sum(lengths) > 50_000 > 2 * max(lengths)


def test_traces_profilers_and_forks_work_between_windows():
    def collate(_):
        return torch_profiler.is_profiling(), sys.gettrace()

    def act(step):
        if step == 60:
            with cp.trace_memory() as inner:
                torch.empty(MIB)
            assert inner.lines[0].source == "torch.empty(MIB)"
        if step == 90:
            options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
            assert list(torch.utils.data.DataLoader([0], **options)) == [(False, None)]
        if step == 120:
            with torch.profiler.profile() as profiler:
                time.sleep(0.01)
                torch.ones(1).sum()
            assert "aten::sum" in {event.name for event in profiler.events()}
        if step == 150:
            torch.empty(2 * MIB)

    assert as_trial(training(160, act)).peak_bytes // MIB == 8


def test_a_class_trainables_calls_share_their_windows():
    kept = []

    def step():
        kept.append(torch.empty(1024))
        with contextlib.suppress(RuntimeError):
            torch.empty(2**45 * (len(kept) == 40))

    trace = as_trial(*[step] * 50)
    assert (trace.peak_bytes, "and the program went on" in str(trace)) == (50 * 4096, True)
