"""What release 0.1.0 pickled. Tune keeps such errors, with their reports, in users' results."""

import functools
import json
import pickle
from pathlib import Path

import pytest
from helpers import culprits, found

import closure_probe as cp
from closure_probe.pytest_plugin.budgets import Budget

PICKLES = Path(__file__).parent / "released" / "pickles-0.1.0"


def load(name):
    return pickle.loads((PICKLES / f"{name}.pkl").read_bytes())


def test_a_report():
    report = load("report")
    assert type(report) is cp.Report
    assert culprits(report) == ["self.history", "param_space['table']", "self.features"]
    assert ("unread", "self.history") in found(report)
    assert cp.Report.from_dict(report.to_dict()) == report


def test_a_diff():
    diff = load("diff")
    assert diff.changes[1] == cp.Change("self.history", *(
        each["self.history"].bytes for each in (diff.older, diff.newer)
    ))  # fmt: skip
    assert "Model.train grew by 781.2 KiB" in str(diff)


@pytest.mark.parametrize(
    "cls",
    [
        cp.ClosureProbeError,
        cp.ClosureTooLargeError,
        cp.UnpicklableCaptureError,
        cp.ClosureSizeWarning,
    ],
)
def test_an_error_with_its_report(cls):
    error = load(cls.__name__)
    assert (type(error), error.report) == (cls, load("report"))
    assert str(error).startswith("The trainable is too large.\n\nModel.train pickles to 4.6 MiB.")


def test_an_error_without_a_report():
    error = load("FormatError")
    assert (type(error), str(error)) == (cp.FormatError, "report.json is empty.")


def test_a_trace():
    trace = load("trace")
    assert (type(trace), trace.peak_bytes) == (cp.Trace, 4 * 2**20)
    assert "train.py:6" in str(trace)


def test_an_out_of_memory_error_with_its_trace():
    failure = load("out-of-memory").report.failure
    assert (failure.filename, failure.lineno, failure.bytes) == ("train.py", 9, 2**52)


def test_a_prediction():
    prediction = load("prediction")
    assert (type(prediction), prediction.reliable) == (cp.Prediction, True)
    assert prediction.largest_size_within("8.1MiB") == 1036
    assert prediction.total_bytes == sum(prediction.parts.values()) == prediction.peak_bytes
    assert all("besides the model" in text for text in (str(prediction), prediction.to_html()))


def test_a_decorators_state_still_answers_to_its_former_path():
    def decorated(cache):
        @functools.wraps(print_config := lambda config: config)
        def wrapper(config):
            return cache, print_config(config)

        return wrapper

    report = cp.measure(decorated({"rows": bytes(10**5)}))
    assert culprits(report) == ["lambda:cache['rows']"]
    report = cp.Report.from_dict(report.to_dict())
    assert report["wrapper:cache['rows']"] is report.culprits[0]
    assert "over its budget" in Budget.parse("1MB", {"wrapper:*": 10}).breaches(report)[0]
    saved = json.dumps(report.to_dict()).replace("lambda:cache", "wrapper:cache")
    assert report.diff(cp.Report.from_dict({**json.loads(saved), "renamed": {}})).changes == ()
