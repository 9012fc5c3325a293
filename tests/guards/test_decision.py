"""Where our own work fails, code that Ray accepts goes to Ray as it is, with one warning."""

import sys
import warnings

import pytest
import ray
from helpers import eventually, numbers, stored_mib
from ray import tune

import closure_probe as cp
from closure_probe.capture.sizing import reducer
from closure_probe.cluster import payloads
from closure_probe.guards import examination

pytestmark = pytest.mark.usefixtures("cluster")


def as_task(data):
    return ray.get(ray.remote(lambda: len(data)).remote())


def as_actor(data):
    class Table:
        def size(self):
            return len(data)

    actor = ray.remote(Table).remote()
    return ray.get(actor.size.remote())


def as_trainable(data):
    tuner = tune.Tuner(lambda config: {"n": len(data)}, run_config=tune.RunConfig(verbose=0))
    return tuner.fit()[0].metrics["n"]


def fail(*args, **kwargs):
    raise KeyError("a fault of ours")


FAULTS = {
    "measuring": (examination, "freeze"),
    "reducing": (reducer.Reducer, "override"),
    "packing": (payloads, "pack_skeleton"),
    "exporting": (payloads.Payload, "_ticket"),
}


@pytest.mark.parametrize("submit", [as_task, as_actor, as_trainable])
@pytest.mark.parametrize("place", FAULTS.values(), ids=FAULTS)
def test_a_fault_of_ours_costs_one_warning(monkeypatch, submit, place):
    monkeypatch.setattr(*place, fail)
    with cp.guard(0), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert submit(numbers(2)) == 2**18
    [warning] = [each for each in caught if each.category is cp.ClosureSizeWarning]
    assert "to Ray as it is" in str(warning.message)
    assert "It is offloaded" not in str(warning.message)
    assert warning.filename == __file__
    assert eventually(lambda: stored_mib() < 1)


@pytest.mark.parametrize("submit", [as_task, as_trainable])
@pytest.mark.parametrize("place", ["measuring", "packing"])
def test_what_ray_would_refuse_is_stopped_with_the_fault(monkeypatch, submit, place):
    monkeypatch.setattr(*FAULTS[place], fail)
    with cp.guard(), pytest.raises(cp.ClosureTooLargeError, match=r"for Ray.*a fault of ours"):
        submit(numbers(110))


def test_warn_steps_aside_and_raise_does_not(monkeypatch):
    monkeypatch.setattr(*FAULTS["measuring"], fail)
    with cp.guard(on_oversize="warn"), pytest.warns(cp.ClosureSizeWarning, match="fault of ours"):
        assert as_task([1]) == 1
    with cp.guard(on_oversize="raise"), pytest.raises(KeyError):
        as_task([1])


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pickle has a limit of its own from 3.12")
def test_nesting_past_our_limit_and_within_pickles():
    chain, limit = [], sys.getrecursionlimit()
    for _ in range(6000):
        chain = [chain]
    with cp.guard(), pytest.raises(cp.UnpicklableCaptureError, match="too deep"):
        as_task(chain)
    sys.setrecursionlimit(30_000)
    try:
        with cp.guard(), pytest.warns(cp.ClosureSizeWarning, match="too deep"):
            assert as_task(chain) == 1
    finally:
        sys.setrecursionlimit(limit)
