"""After a GPU has run out, what we offer would have fitted."""

import gc
import re

import pytest
import torch
from helpers import MIB, found
from torch import nn

import closure_probe as cp

pytestmark = pytest.mark.cuda


def train(width, batch, parts=1, optimizer=torch.optim.Adam, depth=4, foreach=False):
    layers = (m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU()))
    model = nn.Sequential(*layers).to("cuda")
    optimizer = optimizer(model.parameters(), foreach=foreach)
    for _ in range(2):
        for _ in range(parts):
            model(torch.ones(batch // parts, width, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def advice_on(step):
    with pytest.raises(torch.OutOfMemoryError), cp.trace_memory() as trace:
        step()
    gc.collect()
    torch.cuda.empty_cache()
    return {finding.code: finding for finding in trace.findings}


@pytest.mark.parametrize("batch", [2**15, 2**16, 2**17])
def test_the_batch_is_split_far_enough(simulated, batch):
    simulated.set_capacity(128 * MIB)
    finding = advice_on(lambda: train(128, batch))["consider-accumulation"]
    assert "which fits" in finding.message
    train(128, batch, int(re.search(r"in (\d+)", finding.fix)[1]))


def test_state_that_was_still_to_be_made_counts(simulated):
    simulated.set_capacity(200 * MIB)
    [finding] = advice_on(lambda: train(2048, 8)).values()
    assert (finding.code, "which fits" in finding.message) == ("consider-lighter-optimizer", True)
    train(2048, 8, optimizer=torch.optim.SGD)


def test_it_says_when_no_single_change_is_enough(simulated):
    simulated.set_capacity(240 * MIB)
    findings = advice_on(lambda: train(2048, 4096))
    assert {"consider-accumulation", "consider-lighter-optimizer"} <= findings.keys()
    assert all("No single change is enough" in each.message for each in findings.values())


def test_a_cap_on_the_process_is_no_fragmentation(simulated):
    simulated.set_capacity(400 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.1)
    assert [*advice_on(lambda: torch.empty(16 * MIB, device="cuda"))] == ["memory-cap"]


def test_a_broadcast_that_does_not_fit_is_named(simulated):
    simulated.set_capacity(64 * MIB)
    points = torch.ones(1024, 64, device="cuda")
    assert [*advice_on(lambda: (points[:, None] - points).sum(-1))] == ["reduced-broadcast"]


def test_replaying_a_graph_is_a_gap(simulated):
    with pytest.warns(RuntimeWarning, match="CUDA graph"), cp.trace_memory() as trace:
        torch.cuda.CUDAGraph().replay()
    assert (len(trace.gaps), found(trace)) == (1, [])


def test_the_free_fix_comes_first_and_fits(simulated):
    simulated.set_capacity(150 * MIB)
    options = {"width": 512, "batch": 8, "depth": 30, "optimizer": torch.optim.Adam}
    first, *_ = advice_on(lambda: train(**options, foreach=None)).values()
    assert ("foreach=False" in first.fix, "which fits" in first.message) == (True, True)
    train(**options)


def test_a_leak_gets_no_choice(simulated):
    def leak():
        model, kept = nn.Linear(256, 256).cuda(), []
        while True:
            (output := model(torch.ones(2048, 256, device="cuda"))).sum().backward()
            kept.append(output.detach())

    simulated.set_capacity(64 * MIB)
    assert [*advice_on(leak)] == ["piled-up"]
