"""`pickler="multiprocessing"` agrees with that pickler, and has none of its effects."""

import multiprocessing
import socket
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import found

import closure_probe as cp


def measured(obj):
    return cp.measure(obj, pickler="multiprocessing")


def test_tensors_count_as_handles_and_arrays_in_full():
    held = [torch.ones(10**6), torch.nn.Linear(300, 300), np.ones(10**5), {1: 2}.keys]
    report = measured(held)
    assert not held[0].is_shared()
    assert not held[1].weight.is_shared()
    assert report.total_bytes == pytest.approx(len(ForkingPickler.dumps(held)), abs=500)
    assert "shared memory" in str(report)


def test_sockets_pipes_and_its_own_locks_travel():
    with socket.socket() as link:
        report = measured(
            [link, multiprocessing.Pipe(), multiprocessing.get_context("spawn").Lock()]
        )
    assert found(report) == []
    assert "obj[2] can be given to a process as it starts" in str(report)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(1, requires_grad=True) * 2, "obj[0].detach()"),
        (lambda: lambda: 0, "at the top level"),
        (threading.Lock, "create it inside the worker"),
    ],
)
def test_what_it_refuses_is_a_finding(make, words):
    [finding] = measured(held := [make()]).findings
    assert words in finding.fix
    with pytest.raises(Exception, match=r"pickle|local object|non-leaf"):
        ForkingPickler.dumps(held)


def test_a_dask_collection_is_said_not_to_be_optimized():
    dask = pytest.importorskip("dask")
    assert "Dask optimizes a graph before" in " ".join(cp.measure(dask.delayed(len)("a")).notes)
