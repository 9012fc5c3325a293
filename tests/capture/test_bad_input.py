"""Hostile objects give a report or a clear error, and measuring leaves everything as it was."""

import concurrent.futures
import copy
import pickle
import random
import threading

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from helpers import cloudpickle, eventually, found, measured, numbers, stored_mib

import closure_probe as cp


def fail(*args):
    raise RuntimeError("boom")


def test_a_repr_that_raises_is_never_called():
    rude = type(
        "Rude", (), {"__repr__": fail, "__str__": fail, "__len__": fail, "__bool__": fail}
    )()
    rude.data = numbers(1)
    assert ".data" in str(measured({rude: rude}, memory=True))


@pytest.mark.parametrize(
    "hook", ["__reduce__", "__reduce_ex__", "__getstate__", "__getattribute__"]
)
def test_a_pickling_hook_that_raises_is_a_finding(hook):
    rude, data = [type("Rude", (), {hook: fail})()], numbers(1)
    report = cp.measure(lambda config: (rude, data), memory=True)
    assert found(report) == [("unpicklable", "rude[0]")]
    assert "boom" in report.findings[0].message
    assert report["data"].bytes > 2**20


@pytest.mark.parametrize("getattr_", [fail, lambda self, name: self.missing])
def test_a_getattr_that_raises_or_recurses(getattr_):
    rude = type("Rude", (), {"__getattr__": getattr_})()
    rude.data = numbers(1)
    for root in (rude, [rude], lambda config: rude):
        assert "pickles to" in str(cp.measure(root, memory=True))


def test_a_reduce_that_never_ends():
    class Endless:
        def __reduce__(self):
            return list, (Endless(),)

    with pytest.raises(cp.UnpicklableCaptureError, match="too deep"):
        cp.measure(Endless())


def test_odd_keys_stay_short_and_printable():
    keys = ["\x1b[2J\n", "k" * 10**6, "é\udc80", 10**5000, (1, ("a",)), float("nan")]
    report = measured({key: [numbers(0.1), {}] for key in keys})
    text = str(report)
    assert all(line.isprintable() and len(line) < 160 for line in text.splitlines())
    assert max(len(node.path) for node in report.root.walk()) < 200


def test_nesting_that_pickle_can_follow_is_measured():
    nested = numbers(1)
    for _ in range(200):
        nested = [nested]
    measured(nested)


@pytest.mark.parametrize("limit", [1000, 10**6])
def test_deeper_nesting_is_refused_with_its_path(script, limit):
    script(f"""
        import sys, closure_probe as cp
        sys.setrecursionlimit({limit})
        chain = None
        for _ in range(200_000):
            chain = [chain]
        try:
            cp.measure(lambda config: chain)
        except cp.UnpicklableCaptureError as error:
            assert "too deep to pickle at lambda" not in str(error) and "chain[0][0]" in str(error)
            assert len(str(error)) < 5000
        else:
            raise AssertionError
    """)


def test_measuring_changes_nothing():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.ones(9)), shuffle=True
    )
    held = [
        loader,
        iter([1, 2]),
        torch.nn.LazyLinear(2),
        random.Random(0),
        np.random.default_rng(0),
    ]
    before = states(), cloudpickle.dumps(held[1]), held[3].getstate()
    cp.measure(held, memory=True)
    assert (states(), cloudpickle.dumps(held[1]), held[3].getstate()) == before


def test_measuring_pins_no_reference(cluster):
    held = [ray.put(numbers(20))]
    cp.measure(held)
    assert stored_mib() > 19
    held.clear()
    assert eventually(lambda: stored_mib() < 1)


def test_several_threads_at_once():
    objects = [[torch.zeros(n * 100), [str(i) for i in range(n * 100)]] for n in range(32)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        totals = [report.total_bytes for report in pool.map(cp.measure, objects)]
    assert totals == [len(cloudpickle.dumps(obj)) for obj in objects]


@pytest.mark.parametrize("obj", [None, 5, 1.5, (), "", b"x", int, len, np, ..., [[]]])
def test_any_object_can_be_measured(obj):
    assert "pickles to" in str(measured(obj))


def test_a_param_space_that_is_no_dict():
    with pytest.raises(TypeError, match="param_space must be a dict"):
        cp.measure(print, [1])


def test_a_cycle_through_a_reductions_arguments():
    class Member: ...

    for base in (set, frozenset):
        member = Member()
        member.team = type("Team", (base,), {})([member])
        measured(member.team)


def test_things_without_a_module():
    odd, function = type("Odd", (), {"__module__": None})(), lambda: 0
    function.__module__ = None
    odd.data = numbers(1)
    for root in (odd, type(odd), function, [odd] * 600):
        assert "pickles to" in str(measured(root))
    odd.lock = threading.Lock()
    assert found(cp.measure(odd)) == [("unpicklable", "self.lock")]


@pytest.mark.parametrize("tail", [([1],), (None, [(1, 2)]), (None, iter([[1, 2]]))])
def test_a_reduction_whose_items_pickle_refuses(tail):
    odd = type("Odd", (), {"__reduce__": lambda self: (dict, (), None, *map(copy.copy, tail))})()
    with pytest.raises((pickle.PicklingError, TypeError)):
        cloudpickle.dumps(odd)
    assert found(cp.measure(odd)) == [("unpicklable", "self")]


@pytest.mark.parametrize(
    "dtype",
    [
        "Int64",
        "Float32",
        "boolean",
        "category",
        "string[python]",
        "string[pyarrow]",
        object,
        "datetime64[ns, UTC]",
        "timedelta64[s]",
        "Sparse[int]",
        "int64[pyarrow]",
    ],
)
@pytest.mark.parametrize("make", [pd.DataFrame, lambda c: c, lambda c: c.to_frame().set_index(c)])
def test_describing_pandas_leaves_no_cache(dtype, make):
    held = make(pd.Series([1, 0, 1, 1], name="n").astype(dtype)).iloc[::2]
    cloudpickle.dumps(held)  # pickling may itself fill a cache
    before = cloudpickle.dumps(held)
    report = cp.measure(held)
    assert (report.total_bytes, cloudpickle.dumps(held)) == (len(before), before)
    assert "2 rows" in report.root.summary
