"""`portable` on this side, and under `pickle`."""

import copy
import functools
import pickle
import socket
import threading
import warnings
from collections.abc import Iterable, Iterator

import cloudpickle
import numpy as np
import pytest
import torch

import closure_probe as cp


@pytest.fixture
def model(tmp_path):
    class Model:
        def __init__(self):
            self.table, self.lock, self.double = np.arange(9), threading.Lock(), lambda n: 2 * n
            self.history = [{"raw": "a"}]

        def __len__(self):
            return 3

        def __getitem__(self, n):
            with self.lock:
                return self.double(self.table[:3][n])

        def first(self):
            return self[1]

    return Model()


def sent(obj):
    return pickle.loads(pickle.dumps(obj))


def test_it_acts_as_the_object(model):
    wrapped = cp.portable(model)
    wrapped.epoch = 2
    assert (len(wrapped), wrapped[1], list(wrapped), model.epoch) == (3, 2, [0, 2, 4], 2)
    assert isinstance(wrapped, type(model))
    assert not callable(wrapped)
    assert not isinstance(wrapped, Iterable)
    assert cp.portable(lambda n: -n)(3) == -3
    assert isinstance(cp.portable(iter([1])), Iterator)


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_any_callable_loads_as_itself(model, dumps):
    class Local:
        value = model

    for code in (lambda: model[1], model.first, functools.partial(model.__getitem__, 1)):
        loaded = pickle.loads(dumps(cp.portable(code)))
        assert (type(loaded), loaded()) == (type(code), 2)
    assert pickle.loads(dumps(cp.portable(Local))).__name__ == "Local"


def test_its_methods_and_its_copies_are_portable_too(model):
    wrapped = cp.portable(model)
    assert sent(wrapped.first)() == sent(copy.copy(wrapped))[1] == 2
    assert sent(copy.deepcopy(cp.portable([lambda: 5])))[0]() == 5


def test_an_object_may_hold_its_own_wrapper(model):
    model.job = cp.portable(model.first)
    loaded = sent(model.job)
    assert loaded.__self__.job.__self__ is loaded.__self__


def test_each_pickle_has_the_state_of_its_moment(model, caplog):
    wrapped, model.done = cp.portable(model), threading.Event()
    assert not sent(wrapped).done.is_set()
    model.done.set()
    assert sent(wrapped).done.is_set()
    assert caplog.text.count("rebuilds self.lock, self.done") == 1

    with model.lock, pytest.raises(RuntimeError, match="it is held"):
        sent(wrapped)[0]
    assert sent(wrapped)[1] == 2
    with socket.socket() as model.link, pytest.raises(RuntimeError, match=r"self\.link"):
        sent(wrapped).link.fileno()
    assert "leaves behind self.link" in caplog.text


def test_leave_is_applied_anew(model):
    wrapped = cp.portable(model, leave=["self.history[*]['raw']"])
    sent(wrapped)
    model.history.append({"raw": "b", "epoch": 2})
    last = sent(wrapped).history[1]
    assert (last["epoch"], repr(last["raw"])) == (2, "<left behind: self.history[1]['raw'] (str)>")


def test_it_is_measured_only_once(model):
    calls = []
    model.counted = type("Counted", (), {"__reduce__": lambda _: calls.append(1) or (int, ())})()
    wrapped = cp.portable(model)
    sent(wrapped), calls.clear(), sent(wrapped)
    assert len(calls) == 1


def test_arrays_and_tensors_are_left_to_the_outer_pickler():
    net, table, buffers = torch.nn.Linear(300, 300), np.ones(10**5), []
    net.bias.scale, cells = (lambda: 2), np.array([lambda: 3])
    held = cp.portable([net, torch.optim.SGD(net.parameters()), cells])
    weight, (loaded, optimizer, cells) = sent([net.weight, held])
    assert weight is loaded.weight is optimizer.param_groups[0]["params"][0]
    assert (loaded.bias.scale(), cells[0]()) == (2, 3)
    assert loaded.bias.equal(net.bias)
    assert len(pickle.dumps(cp.portable([table]), 5, buffer_callback=buffers.append)) < 1000


def test_over_the_budget_it_warns_once_or_raises_each_time():
    table = np.ones(1000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sent(wrapped := cp.portable(lambda: table, budget="1kB")), sent(wrapped)
    assert [each.category for each in caught] == [cp.ClosureSizeWarning]
    wrapped = cp.portable(lambda: table, budget="1kB", on_oversize="raise")
    for _ in range(2):
        with pytest.raises(cp.ClosureTooLargeError, match="table") as error:
            sent(wrapped)
    assert "Ray" not in str(error.value)


def test_without_repair_the_error_names_the_path(model):
    with pytest.raises(cp.UnpicklableCaptureError, match=r"(?s)self\.lock.*repair=True"):
        sent(cp.portable(model, repair=False))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_oversize": "offload"}, "'warn' or 'raise'"),
        ({"leave": "a"}, "list"),
        ({"budget": "x"}, "x"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        cp.portable(len, **options)


def test_it_needs_no_ray_and_loads_without_this_package(script):
    script("""
        import pickle, subprocess, sys, threading, closure_probe as cp
        lock, log = threading.Lock(), open("log", "w")
        data = pickle.dumps(cp.portable(lambda: (lock.locked(), repr(log))))
        assert "ray" not in sys.modules
        load = "import sys, pickle; sys.modules['closure_probe'] = sys.modules['wrapt'] = None; "
        load += "print(pickle.load(sys.stdin.buffer)())"
        said = subprocess.check_output([sys.executable, "-c", load], input=data)
        assert said.startswith(b"(False, '<left behind: log")
    """)
