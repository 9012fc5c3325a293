"""What pickles still pickles once it is probed, and still passes for a function."""

import functools
import inspect
import pickle

import pytest
import ray
from helpers import cloudpickle, culprits, numbers

import closure_probe as cp
from closure_probe.guards import session


class Model:
    def __init__(self):
        self.data = numbers(1)

    def score(self, config):
        return len(self.data) and 3

    __call__ = score


def score(config, result=3):
    return result


def rebound(config):
    return 3


KINDS = {
    "method": lambda: Model().score,
    "function": lambda: score,
    "partial": lambda: functools.partial(score, result=3),
    "object": Model,
}


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_pickles_with_its_settings(make, dumps):
    probed = cp.probe(cp.probe(make()), budget=5)
    assert b"closure_probe." not in dumps(probed)
    copy = pickle.loads(dumps(probed))
    assert (copy({}), session.settings_of(copy).budget_bytes) == (3, 5)
    assert inspect.isfunction(probed)
    assert next(iter(inspect.signature(probed).parameters)) == "config"


def test_it_pickles_under_the_name_of_what_it_replaced(monkeypatch):
    monkeypatch.setitem(globals(), "rebound", cp.probe(rebound))
    assert pickle.loads(pickle.dumps(rebound)) is rebound


def test_it_binds_as_a_function_does(monkeypatch):
    monkeypatch.setattr(Model, "score", cp.probe(Model.score))
    assert Model().score({}) == 3
    assert culprits(cp.measure(Model().score)) == ["self.data"]


def test_it_can_be_made_remote(cluster):
    class Local(dict):
        def count(self):
            yield len(self)

    task = ray.remote(cp.probe(Local(a=1).count, budget=0))
    assert [ray.get(each) for each in task.remote()] == [1]
