"""`CLOSURE_PROBE` and `CLOSURE_PROBE_BUDGET`."""

import pytest
from helpers import numbers, scores
from ray import tune

import closure_probe as cp


def train(data):
    return lambda config: {"score": len(data)}


def test_they_replace_the_defaults_and_arguments_win(cluster, monkeypatch):
    probed = cp.probe(train(numbers(2)))
    monkeypatch.setenv("CLOSURE_PROBE", " Raise ")
    monkeypatch.setenv("CLOSURE_PROBE_BUDGET", "1 MB")
    with pytest.raises(cp.ClosureTooLargeError):
        tune.run(probed)
    with cp.guard("2MB", "warn") as guard, pytest.warns(cp.ClosureSizeWarning):
        tune.run(train(numbers(2)), verbose=0)
    assert guard.reports[0].budget_bytes == 2 * 10**6


def test_off_wins_over_everything(cluster, monkeypatch):
    probed = cp.probe(train([1]), budget=0, on_oversize="raise")
    monkeypatch.setenv("CLOSURE_PROBE", "off")
    with cp.guard(0, "raise") as guard:
        assert scores(probed) == [1]
    assert guard.reports == []


@pytest.mark.parametrize("variable", ["CLOSURE_PROBE", "CLOSURE_PROBE_BUDGET"])
def test_a_bad_value_names_its_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ValueError, match=f"{variable}.*'lots'"):
        cp.guard()
