import dataclasses
import pickle
import threading

import pytest
from helpers import numbers

import closure_probe as cp


def test_the_report_gives_total_budget_limit_culprits_and_advice():
    features, labels = numbers(3), numbers(1)

    def train(config):
        return features, labels

    lines = str(dataclasses.replace(cp.measure(train), budget_bytes=2**20)).splitlines()
    assert lines[0] == "train pickles to 4.0 MiB, over the budget of 1.0 MiB."
    assert "95.4 MiB" in lines[1]
    assert lines[3].split() == ["3.0", "MiB", "75%", "features", "ndarray:", "int64", "[393216]"]
    assert "What to do" in lines


@pytest.mark.parametrize("locks", [0, 1, 7, 30, 500])
def test_at_most_forty_lines_also_inside_an_error(locks):
    held = {f"part {n}": {"x": bytes([n]) * 10**5} for n in range(30)}
    held["locks"] = [threading.Lock() for _ in range(locks)]
    report = cp.measure(held)
    assert len(str(report).splitlines()) <= 40
    assert len(str(cp.ClosureTooLargeError("Too large.", report)).splitlines()) <= 40
    assert report.to_text(None).count("[unpicklable]") == locks


@pytest.mark.parametrize(
    "cls", [cp.ClosureTooLargeError, cp.UnpicklableCaptureError, cp.ClosureSizeWarning]
)
def test_errors_print_their_report_and_survive_pickling(cls):
    report = cp.measure([numbers(1)])
    error = pickle.loads(pickle.dumps(cls("Headline.", report)))
    assert (type(error), error.report) == (cls, report)
    assert str(error) == f"Headline.\n\n{report}"
    assert not isinstance(error, TypeError | pickle.PicklingError)
