"""A rebuilt object has all of its state, or the difference is named, or it is left behind."""

import collections
import copy
import functools
import io
import multiprocessing.reduction
import pickle
import queue
import sqlite3
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import ray
import torch
from helpers import arrived, cloudpickle, eventually
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import closure_probe as cp
from closure_probe.repair import rebuilders

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def sent(**parts):
    return arrived(SimpleNamespace(**parts))


def error_of(placeholder):
    with pytest.raises(RuntimeError) as caught:
        bool(placeholder)
    return str(caught.value)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_every_weight_of_a_scripted_rnn_gets_its_gradient(cell, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = cell(3, 3, num_layers=2)

        def forward(self, x):
            return self.rnn(x)[0]

    net = sent(net=torch.jit.script(Net()))[0].net
    net(torch.ones(2, 1, 3)).sum().backward()
    assert [p.grad is not None for p in net.parameters()] == [True] * 8


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("script", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(3))])
def test_a_scripted_child_stays_a_part_of_its_parent(script, order):
    net = script(nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.Tanh()))
    (net_copy, child), report = (
        each[::order] if type(each) is list else each
        for each in arrived([net, next(net.children())][::order])
    )
    assert child is next(net_copy.children())
    nn.init.zeros_(next(child.parameters()))
    assert torch.equal(net_copy(torch.ones(3)), list(child.parameters())[1].tanh())
    assert (type(net_copy), type(child), report.notes) == (
        type(net),
        type(next(net.children())),
        (),
    )


def test_a_scripted_sequence_can_still_be_indexed():
    net = sent(net=torch.jit.script(nn.Sequential(nn.ReLU(), nn.Linear(2, 2))))[0].net
    assert len(net) == 2
    assert net[1].weight is next(net.parameters())


def test_of_two_scripted_modules_with_one_child_one_says_why_it_stays():
    child = torch.jit.script(nn.Linear(2, 2))
    nets, report = arrived([torch.jit.script(nn.Sequential(child)) for _ in "ab"])
    [stays] = (int(path[-2]) for path in report.left_behind)
    assert torch.equal(nets[1 - stays](torch.ones(2)), child(torch.ones(2)))
    assert "it shares a submodule with another scripted module" in error_of(nets[stays])


def test_a_scripted_module_that_cannot_be_saved_says_why():
    class Net(nn.Module):
        @torch.jit.ignore
        def helper(self, x):
            return x

        def forward(self, x):
            return self.helper(x)

    assert "Could not export Python function" in error_of(sent(net=torch.jit.script(Net()))[0].net)


def filled_cache():
    (cached := functools.cache(lambda: 1))()
    return cached


def taken_semaphore():
    (semaphore := threading.Semaphore()).acquire()
    return semaphore


def loader_with_workers(shuffle):
    list(loader := DataLoader(range(4), shuffle=shuffle, num_workers=1, persistent_workers=True))
    return loader


def traced_with(constant):
    return SimpleNamespace(f=torch.jit.trace(lambda x: x * TABLE, torch.ones(2)), held=constant)


def compiled(hooks):
    module = torch.compile(nn.ReLU(), backend="eager")
    for hook in hooks:
        module.register_forward_hook(hook)
    return module


TABLE = torch.ones(2)
DIFFERENCES = {
    "empty cache": (filled_cache, lambda: functools.cache(lambda: 1)),
    "is at zero": (taken_semaphore, threading.Semaphore),
    "next shuffle": (lambda: loader_with_workers(True), lambda: loader_with_workers(False)),
    "traced with": (lambda: traced_with(TABLE), lambda: traced_with(TABLE.clone())),
    "standard error": (
        lambda: tqdm(file=io.TextIOWrapper(io.BufferedWriter(io.BytesIO()))),
        lambda: tqdm(delay=100),
    ),
    "lacks the hooks": (lambda: compiled([print]), lambda: compiled([])),
}


@pytest.mark.parametrize("words", DIFFERENCES)
def test_a_difference_is_noted_only_where_it_arises(words):
    differs, is_the_same = (make() for make in DIFFERENCES[words])
    [note] = sent(differs=differs)[1].notes
    assert note.startswith("In a worker, self.differs")
    assert words in note
    assert sent(same=is_the_same)[1].notes == ()


def test_a_flag_that_the_driver_has_set_is_noted_and_logged(cluster, caplog):
    assert sent(cudnn=torch.backends.cudnn)[1].notes == ()
    cudnn = torch.backends.cudnn
    with cudnn.flags(enabled=True, benchmark=True), cp.guard(repair=True) as guard:
        assert ray.get(ray.remote(lambda: cudnn.benchmark).remote()) is False
    [note] = guard.reports[0].notes
    assert "without your cudnn.benchmark = True" in note
    assert note in caplog.text
    assert " ".join(note.split()) in " ".join(str(guard.reports[0]).split())


@pytest.mark.parametrize("make", [threading.Condition, lambda: threading.Semaphore(0)])
def test_what_a_thread_waits_on_is_left_behind(make):
    awaited = make()

    def wait():
        with awaited:
            getattr(awaited, "wait", bool)()

    (waiter := threading.Thread(target=wait)).start()
    assert eventually(lambda: sent(awaited=awaited)[1].left_behind == ("self.awaited",))
    assert "a thread waits on it" in error_of(sent(awaited=awaited)[0].awaited)
    if hasattr(awaited, "notify"):
        with awaited:
            awaited.notify()
    else:
        awaited.release()
    waiter.join()


def test_held_locks_are_waited_for_together_and_a_brief_hold_does_not_count(monkeypatch):
    held, brief, pauses = [threading.Lock() for _ in range(50)], threading.Lock(), []
    for lock in (*held, brief):
        lock.acquire()
    monkeypatch.setattr(
        time, "sleep", lambda s: (pauses.append(s), brief.locked() and brief.release())
    )
    copy, report = sent(held=held, brief=brief)
    assert (len(report.left_behind), report.rebuilt) == (50, ("self.brief",))
    assert "it is held" in error_of(copy.held[7])
    assert sum(pauses) < 0.05


def test_a_weak_reference_goes_with_a_target_that_is_left_behind():
    jobs = queue.Queue()
    jobs.owner = target = nn.ReLU()
    copy, report = sent(to_jobs=weakref.ref(jobs), to_inside=weakref.ref(target), jobs=jobs)
    assert sorted(report.left_behind) == ["self.jobs", "self.to_inside", "self.to_jobs"]
    assert "the object that it refers to does not travel" in error_of(copy.to_inside)


def test_a_placeholder_is_heard_once(capsys):
    copy, _ = sent(first=(n for n in ()), second=(n for n in ()))
    for placeholder in (copy.first, copy.first, copy.second):
        error_of(placeholder)
    heard = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
    assert heard == ["self.first", "self.second"]


def test_what_rays_pickler_has_been_taught_is_left_alone_unless_asked(monkeypatch):
    taught = type(threading.Lock())
    monkeypatch.setitem(cloudpickle.Pickler.dispatch_table, taught, lambda _: (threading.Lock, ()))
    parts = {"jobs": queue.Queue(), "event": threading.Event(), "lock": threading.Lock()}
    report = sent(**parts)[1]
    assert (report.rebuilt, report.left_behind) == ((), ())
    monkeypatch.setattr(rebuilders, "_registered", {queue.Queue: lambda _: (collections.deque, ())})
    copy, report = arrived(parts, leave=["obj['lock']"])
    assert (type(copy["jobs"]), report.left_behind) == (collections.deque, ("obj['lock']",))


def through_torch(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


PICKLERS = {
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "cloudpickle": lambda obj: pickle.loads(cloudpickle.dumps(obj)),
    "multiprocessing": lambda obj: pickle.loads(
        multiprocessing.reduction.ForkingPickler.dumps(obj)
    ),
    "torch": through_torch,
}


def double(x):
    return x * 2


@pytest.mark.parametrize("again", PICKLERS.values(), ids=PICKLERS)
@pytest.mark.slow
def test_a_rebuilt_object_pickles_again_as_it_is_then(again):
    net = torch.jit.trace(nn.Sequential(nn.Linear(2, 1)), torch.ones(2))
    parts, _ = sent(
        net=net,
        weak=weakref.ref(net),
        condition=threading.Condition(),
        event=threading.Event(),
        bar=tqdm(total=5, delay=100),
        cached=functools.cache(abs),
        compiled=torch.compile(double, backend="eager"),
        scripted=torch.jit.script(double),
        loader=loader_with_workers(False),
    )
    parts.event.set()
    parts.bar.update(3)
    list(parts.loader)
    for weight in parts.net.parameters():
        nn.init.ones_(weight)
    last, x = again(again(parts)), torch.ones(2)
    with last.condition:
        assert (last.event.is_set(), last.bar.n, last.cached(-2)) == (True, 3, 2)
    assert (last.net(x), last.compiled(x).sum(), last.scripted(x).sum()) == (3, 4, 4)
    assert (last.weak(), len(list(last.loader))) == (last.net, 4)


def test_only_rebuilt_locks_pickle():
    lock = sent(lock=threading.Lock())[0].lock
    assert copy.deepcopy(lock) is not lock
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(threading.Lock())


def test_a_registered_repair_goes_on_working_from_a_worker(cluster, monkeypatch):
    class Database:
        def __init__(self, name):
            self.name, self.connection = name, sqlite3.connect(":memory:")

    monkeypatch.setattr(rebuilders, "_registered", {Database: lambda d: (Database, (d.name,))})
    database = Database("first")

    def rename_and_pass_on(hops):
        database.name += " again"
        inner = ray.remote(num_cpus=0)(lambda: rename_and_pass_on(hops - 1))
        return ray.get(inner.remote()) if hops else database.name

    with cp.guard(repair=True):
        assert ray.get(ray.remote(rename_and_pass_on).remote(2)) == "first again again again"


def test_a_loader_that_reads_in_order_shifts_no_random_numbers():
    list(loader := DataLoader(range(4), num_workers=1, persistent_workers=True))

    def draw_after(rows):
        torch.manual_seed(0)
        return list(rows), torch.rand(1)

    assert draw_after(arrived(loader)[0]) == draw_after(loader)
    assert loader.generator is None
