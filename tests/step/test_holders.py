"""A trace finds the variable that holds a tensor, in whatever container it is kept."""

import collections
import contextlib
import functools
import os
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn

import closure_probe as cp
from closure_probe.capture.sizing import collector


class Slots:
    __slots__ = ("kept",)

    def __init__(self):
        self.kept = []


def filler():
    return (torch.zeros(1) for _ in range(500))


KEEPERS = {
    "list": (lambda: list(filler()), list.append, "history"),
    "deque": (lambda: collections.deque(filler()), collections.deque.append, "history"),
    "deque, left": (lambda: collections.deque(filler()), collections.deque.appendleft, "history"),
    "dict": (lambda: dict(enumerate(filler())), lambda d, t: d.update({len(d): t}), "history"),
    "set": (set, set.add, "history"),
    "slots": (Slots, lambda each, t: each.kept.append(t), "history.kept"),
    "namespace": (
        lambda: types.SimpleNamespace(by=collections.defaultdict(list)),
        lambda each, t: each.by["loss"].append(t),
        "history.by['loss']",
    ),
}


@pytest.mark.parametrize("kind", KEEPERS)
def test_a_leak_is_found_in_any_container(kind):
    make, keep, path = KEEPERS[kind]
    history = make()
    with cp.trace_memory() as trace:
        for _ in range(10):
            keep(history, torch.ones(256, 256))
    assert trace.tensors[0].held_by == path


# Generated leaks: something that a pass makes, wrapped at random, and put where it will stay.

WIDTH = 256


def a_tensor():
    return torch.rand(WIDTH, WIDTH)


def a_graph():
    return (torch.rand(WIDTH, WIDTH) * torch.ones(1, requires_grad=True)).sum()


def a_model():
    (model := nn.Linear(WIDTH, WIDTH, bias=False))(torch.ones(WIDTH))
    return model


def in_a_generator(value):
    yield value


def behind_many_objects(value):
    return [[[] for _ in range(80)] for _ in range(40)] + [[[value]]] + [[] for _ in range(70)]


WRAPPERS = [
    lambda value: [value],
    lambda value: {"key": value},
    lambda value: types.SimpleNamespace(value=value),
    lambda value: lambda: value,
    lambda value: functools.partial(print, value),
    lambda value: iter([value]),
    lambda value: [value].append,
    in_a_generator,
    behind_many_objects,
]


def in_a_list(make):
    history = []
    for _ in range(6):
        history.append(make())
    return "piled-up", "history holds"


def in_a_cache(make):
    lookup = functools.lru_cache(None)(lambda key: make())
    for key in range(6):
        lookup(key)
    return "piled-up", "lookup holds"


def in_a_modules_global(make):
    exec("registry = []", vars(sys.modules.setdefault("zoo", types.ModuleType("zoo"))))
    for number in range(6):
        sys.modules["zoo"].registry.append((number, make()))
    del sys.modules["zoo"]
    return "piled-up", "zoo.registry holds"


def in_a_traceback(make):
    def fail():
        raise KeyError(id(kept := make()), type(kept))

    errors = []
    for _ in range(6):
        try:
            fail()
        except KeyError as error:
            errors.append(error)
    return "kept-exception", "errors holds"


def in_a_cycle(make):
    class Run:
        def __init__(self):
            self.kept, self.again = make(), self.__init__

    for _ in range(6):
        Run()
    return "reference-cycle", "cycle through Run"


PLACES = [in_a_list, in_a_cache, in_a_modules_global, in_a_traceback, in_a_cycle]


@pytest.mark.parametrize("seed", range(int(os.getenv("SEEDS", "15"))))
def test_growth_is_found_whatever_holds_it(seed):
    draw = random.Random(seed)
    made, place = [a_tensor, a_graph, a_model][seed % 3], PLACES[seed % len(PLACES)]
    wrappers = draw.choices(WRAPPERS, k=draw.randrange(3))

    def make():
        return functools.reduce(lambda value, wrap: wrap(value), wrappers, made())

    with collector.paused(), cp.trace_memory() as trace:
        code, words = place(make)
    code = "retained-graph" if (made, code) == (a_graph, "piled-up") else code
    [finding] = [finding for finding in trace.findings if not finding.is_choice]
    assert (finding.code, words in finding.message) == (code, True), finding
    assert finding.saves_bytes == pytest.approx(5 * WIDTH * WIDTH * 4, abs=trace.peak_bytes / 5)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_graph_that_no_python_object_holds():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    with cp.trace_memory() as trace:
        for _ in range(8):
            model(torch.ones(1024, 64)).square().sum().backward(create_graph=True)
    [finding] = trace.findings
    assert (finding.code, "create_graph" in finding.fix) == ("retained-graph", True)


def test_what_another_thread_holds_is_no_garbage():
    def hold(box):
        box.append(box)
        ready.release()
        done.wait()

    ready, done = threading.Semaphore(0), threading.Event()
    with cp.trace_memory() as trace:
        for _ in range(6):
            threading.Thread(target=hold, args=([a_tensor()],)).start()
            ready.acquire()
    done.set()
    assert [finding.message[:9] for finding in trace.findings] == ["Something"]


def test_an_ensemble_is_no_leak():
    with cp.trace_memory() as trace:
        models = [nn.Linear(WIDTH, WIDTH) for _ in range(8)]
        for model, optimizer in [(m, torch.optim.Adam(m.parameters())) for m in models] * 2:
            model(torch.ones(WIDTH)).sum().backward()
            optimizer.step()
    assert all(finding.is_choice for finding in trace.findings)


def test_an_error_names_older_memory_and_an_earlier_error():
    older, lookup = [torch.ones(2**18) for _ in range(3)], functools.cache(torch.ones)
    lookup(2**20)
    with pytest.raises(RuntimeError) as caught, cp.trace_memory():
        torch.empty(2**45 + len(older))
    assert "lookup holds 4.0 MiB, older holds 3.0 MiB" in str(caught.value)
    with cp.trace_memory() as trace, contextlib.suppress(RuntimeError):
        torch.empty(2**45)
    assert "and the program went on" in str(trace)


@pytest.mark.parametrize(("own", "is_shared"), [("2.00 GiB", True), ("15.00 GiB", False)])
def test_an_error_says_when_another_process_has_the_card(own, is_shared):
    message = (
        "CUDA out of memory. GPU 0 has a total capacity of 16.00 GiB of which 8.00 MiB is free. "
    )
    with pytest.raises(RuntimeError) as caught, cp.trace_memory():
        raise torch.OutOfMemoryError(
            f"{message}Including non-PyTorch memory, this process has {own}"
        )
    assert ("Other processes have about 14.0 GiB" in str(caught.value)) == is_shared


def test_a_loaded_checkpoint_that_is_kept_through_a_loop(tmp_path):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    torch.save({"model": model.state_dict(), "epoch": 1}, tmp_path / "saved.pt")
    with cp.trace_memory() as trace:
        saved = torch.load(tmp_path / "saved.pt")
        model.load_state_dict(saved["model"])
        for _ in range(saved["epoch"], 6):
            model(torch.ones(8, WIDTH)).sum().backward()
    assert "del saved" in trace.findings[0].fix
