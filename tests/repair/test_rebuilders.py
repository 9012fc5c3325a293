"""Each kind of object that is rebuilt gives the results of the original."""

import concurrent.futures
import contextlib
import csv
import ctypes
import functools
import logging
import multiprocessing
import queue
import socket
import sqlite3
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import arrived, found
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import closure_probe as cp
from closure_probe.repair import rebuilders

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def rebuilt(**parts):
    copy, report = arrived(SimpleNamespace(**parts))
    assert (report.left_behind, found(report, "unpicklable")) == ((), [])
    assert report.rebuilt
    return copy


def test_one_lock_under_several_names_stays_one():
    lock, reentrant = threading.Lock(), threading.RLock()
    copy = rebuilt(a=lock, b=[lock], c=threading.Condition(lock), d=reentrant, e=lock.locked)
    with copy.c, copy.d, copy.d:
        assert (copy.a.locked(), copy.b[0] is copy.a, copy.e(), lock.locked()) == (1, 1, 1, 0)


def test_events_and_semaphores_keep_their_state_and_lose_their_waiters():
    done, awaited = threading.Event(), threading.Event()
    done.set()
    waiter = threading.Thread(target=awaited.wait)
    waiter.start()
    copy = rebuilt(done=done, awaited=awaited, slots=threading.BoundedSemaphore(2))
    awaited.set()
    assert (copy.done.wait(0), copy.awaited.wait(0)) == (True, False)
    assert [copy.slots.acquire(False) for _ in range(3)] == [True, True, False]


def held(lock):
    lock.acquire()
    return lock


RESOURCES = {
    "held lock": lambda stack, folder: held(threading.Lock()),
    "held reentrant lock": lambda stack, folder: held(threading.RLock()),
    "held condition": lambda stack, folder: held(threading.Condition()),
    "held semaphore": lambda stack, folder: held(threading.BoundedSemaphore(2)),
    "lock between processes": lambda stack, folder: multiprocessing.Lock(),
    "queue": lambda stack, folder: queue.Queue(),
    "thread": lambda stack, folder: threading.Thread(target=print),
    "future": lambda stack, folder: concurrent.futures.Future(),
    "pool": lambda stack, folder: stack.enter_context(concurrent.futures.ThreadPoolExecutor()),
    "file": lambda stack, folder: stack.enter_context(open(folder / "log", "w")),  # noqa: SIM115
    "csv": lambda stack, folder: csv.writer(sys.stdout),
    "handler": lambda stack, folder: stack.enter_context(
        contextlib.closing(logging.FileHandler(folder / "log"))
    ),
    "database": lambda stack, folder: stack.enter_context(
        contextlib.closing(sqlite3.connect(":memory:"))
    ),
    "socket": lambda stack, folder: stack.enter_context(socket.socket()),
    "pointer": lambda stack, folder: ctypes.pointer(ctypes.c_int(1)),
    "batches": lambda stack, folder: iter(DataLoader(range(4))),
    "writer": lambda stack, folder: stack.enter_context(
        pytest.importorskip("tensorboardX").SummaryWriter(str(folder))
    ),
}


@pytest.mark.parametrize("make", RESOURCES.values(), ids=RESOURCES)
def test_anything_else_is_left_behind_whole(make, tmp_path):
    with contextlib.ExitStack() as stack:
        copy, report = arrived(SimpleNamespace(things={"a": [make(stack, tmp_path), 5]}))
    assert (report.left_behind, report.rebuilt) == (("self.things['a'][0]",), ())
    assert copy.things["a"][1] == 5
    with pytest.raises(RuntimeError, match=r"self\.things\['a'\]\[0\]"):
        bool(copy.things["a"][0])


def test_a_method_of_what_is_left_behind_raises_when_it_is_called(tmp_path):
    with open(tmp_path / "log", "w") as file:
        copy, _ = arrived(SimpleNamespace(file=file, write=file.write))
    with pytest.raises(RuntimeError, match=r"self\.file"):
        copy.write("text")


def test_a_loader_with_live_workers_is_ready_to_iterate():
    loader = DataLoader(TensorDataset(torch.arange(4)), 2, num_workers=1, persistent_workers=True)
    first = [batch.tolist() for (batch,) in loader]
    copy = rebuilt(loader=loader)
    assert [batch.tolist() for (batch,) in copy.loader] == first
    assert [batch.tolist() for (batch,) in loader] == first


def test_compiled_code_keeps_its_results_and_options():
    def doubling(graph, inputs):
        return lambda *args: [2 * each for each in graph(*args)]

    def broken(x):
        torch._dynamo.graph_break()
        return x

    class Broken(nn.Module):
        forward = staticmethod(broken)

    net, x = nn.Linear(2, 1), torch.ones(2)
    function = torch.compile(lambda x: x + 1, backend=doubling, dynamic=True)
    assert function(x).tolist() == [4, 4]
    strict = functools.partial(torch.compile, backend="eager", fullgraph=True)
    copy = rebuilt(
        function=function, net=net, module=strict(net), whole=[strict(broken), strict(Broken())]
    )
    assert copy.function(x).tolist() == [4, 4]
    assert copy.module(x) == net(x)
    assert copy.module.weight is copy.net.weight
    for each in copy.whole:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            each(x)


def test_a_scripted_function():
    @torch.jit.script
    def scaled(x: torch.Tensor, by: float = 2.0):
        return x * by

    copy = rebuilt(scaled=scaled)
    assert (copy.scaled(torch.ones(1)), copy.scaled(torch.ones(1), by=3.0)) == (2, 3)


@pytest.mark.parametrize(
    "script", [torch.jit.script, lambda net: torch.jit.trace(net.eval(), torch.ones(2, 3))]
)
def test_a_scripted_module_trains_with_its_optimizer(script, device):
    net = script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))
    original = SimpleNamespace(net=net, optimizer=torch.optim.SGD(net.parameters(), 0.1))
    copy, x = rebuilt(**vars(original)), torch.randn(4, 3)
    before = net(x).tolist()
    copy.net(x)
    for each in (original, copy):
        each.net(x).square().sum().backward()
        each.optimizer.step()
    assert copy.net(x).tolist() == net(x).tolist() != before
    torch.testing.assert_close(copy.net.state_dict(), net.state_dict())


def test_modules_operators_and_streams_are_the_workers_own():
    own = [torch.backends, torch.backends.cudnn, torch.ops.aten, torch.ops.aten.add.Tensor]
    own += [sys.stdin, sys.stderr, sys.__stdout__, sys.__stdout__.buffer]
    assert all(a is b for a, b in zip(rebuilt(own=own).own, own, strict=True))


def test_a_cached_function_that_calls_itself():
    @functools.lru_cache(maxsize=50, typed=True)
    def fibonacci(n):
        """Slow without the cache."""
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    copy = rebuilt(fibonacci=fibonacci).fibonacci
    assert (copy(80), copy.__doc__) == (23416728348467685, fibonacci.__doc__)
    assert copy.cache_parameters() == fibonacci.cache_parameters()
    assert fibonacci.cache_info().currsize == 0


def test_a_progress_bar_goes_on_from_its_count(capsys):
    tqdm = pytest.importorskip("tqdm").tqdm
    with tqdm(total=5, desc="epochs", mininterval=0) as bar, tqdm([7, 8]) as items:
        bar.update(2)
        assert [path for _, path in found(cp.measure(lambda config: bar))] == ["bar"]
        copy = rebuilt(bar=bar, items=items)
        copy.bar.update()
        assert (copy.bar.n, bar.n, list(copy.items)) == (3, 2, [7, 8])
        copy.bar.close()
    assert "3/5" in capsys.readouterr().err


def test_what_pickle_would_fail_to_load():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Failure(Exception):
        def __init__(self, step, cause):
            super().__init__(f"{cause} at {step}")
            self.step = step

    both = {"wrapper": Wrapper([1, 1]), "error": Failure(3, "NaN")}
    assert found(cp.measure(both), "unloadable") == ["obj['wrapper']", "obj['error']"]
    copy = rebuilt(**both)
    assert (copy.wrapper.count(1), str(copy.error), copy.error.step) == (2, "NaN at 3", 3)


@pytest.fixture
def database(monkeypatch):
    class Database:
        def __init__(self, name):
            self.name, self.connection = name, sqlite3.connect(name)

    monkeypatch.setattr(rebuilders, "_registered", {})
    return Database


def test_a_registered_repair(database):
    cp.register_repair(database, lambda each: (database, (each.name,)))
    copy, report = arrived({"db": database(":memory:")})
    assert copy["db"].connection.execute("select 4").fetchone() == (4,)
    assert report.rebuilt == ("obj['db']",)


@pytest.mark.parametrize(
    ("repair", "cause"), [(lambda each: 1 / 0, "ZeroDivision"), (lambda each: "ab", "must return")]
)
def test_a_fault_in_a_registered_repair_is_not_hidden(database, repair, cause):
    cp.register_repair(database, repair)
    with pytest.raises(cp.UnpicklableCaptureError, match=f"repair for Database.*{cause}"):
        arrived([database(":memory:")])


def test_a_weak_reference_is_rebuilt_only_where_its_target_travels():
    travels, stays = nn.ReLU(), nn.ReLU()
    refs = [weakref.ref(travels), weakref.ref(nn.ReLU()), weakref.ref(stays)]
    copy, report = arrived(SimpleNamespace(refs=refs, net=travels))
    assert (copy.refs[0](), copy.refs[1]()) == (copy.net, None)
    assert report.left_behind == ("self.refs[2]",)
