"""What earlier releases pickled. Tune keeps such errors, with their reports, in users' results."""

import functools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import culprits, found

import closure_probe as cp
from closure_probe.pytest_plugin import baselines
from closure_probe.step import trials

RELEASED = Path(__file__).parent / "released"


def load(name, release="0.1.0"):
    return pickle.loads((RELEASED / f"pickles-{release}" / f"{name}.pkl").read_bytes())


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


def test_a_baseline_with_a_decorators_former_path_shows_only_what_grew():
    def decorated(cache):
        @functools.wraps(print_config := lambda config: config)
        def wrapper(config):
            return cache, print_config(config)

        return wrapper

    report = cp.measure(decorated({"rows": bytes(10**5), "labels": bytes(10**5)}))
    recorded = json.dumps(baselines.outline(report.root)).replace("lambda:cache", "wrapper:cache")
    assert "wrapper:cache['rows']" in recorded
    older = baselines.as_report(report.name, json.loads(recorded))
    grown = cp.measure(decorated({"rows": bytes(10**6), "labels": bytes(10**5)}))
    assert [(change.path, change.delta_bytes) for change in grown.diff(older).changes] == [
        ("lambda:cache['rows']", 900_000)
    ]


def test_a_stored_experiment_finds_its_tracer():
    assert pickle.loads(b"cclosure_probe.step.trials\ntracer\n.") is trials.Tracer


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_every_public_name_loads_from_its_former_module(release):
    """A trainable that mentions one of our functions is pickled with that function's module."""
    names = load("public-names", release)
    assert len(names) > 20
    assert names == {name: getattr(cp, name) for name in names}


@pytest.mark.parametrize("name", ["description", "prediction", "public-names"])
def test_a_pickle_can_be_the_first_to_import_the_package(name):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__.lower())"
    saved = (RELEASED / "pickles-0.2.0" / f"{name}.pkl").read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=saved, capture_output=True)
    assert done.stdout.decode().strip() in (name, "dict"), done.stderr


def test_a_report_a_diff_and_errors_of_0_2_0():
    report = load("report", "0.2.0")
    assert culprits(report)[:2] == ["self.history", "param_space['table']"]
    assert report.rebuilt == ("self.lock",)
    assert ("wrapper:cache", "load:cache") in report.renamed
    assert cp.Report.from_dict(report.to_dict()) == report
    assert load("diff", "0.2.0").changes[0].path == "self.history"
    *carrying, without = load("errors", "0.2.0")
    assert [error.report for error in carrying] == [report] * 4
    assert (type(without), without.report) == (cp.FormatError, None)


def test_traces_and_a_prediction_of_0_2_0():
    trace, prediction = load("trace", "0.2.0"), load("prediction", "0.2.0")
    assert (trace.tensors[0].held_by, trace.findings[0].code) == ("kept", "piled-up")
    assert "held by kept, which gains 1.0 MiB on each pass" in str(trace)
    assert load("out-of-memory", "0.2.0").report.failure.bytes == 2**47
    assert (prediction.total_bytes, prediction.largest_size_within("16MiB")) == (13_115_400, 682)
    assert "12.5 MiB on cpu, in all" in str(prediction)


def test_a_description_of_0_2_0():
    assert load("description", "0.2.0") == cp.Description("dataset", "3 shards", {".rows": [1]})


def test_a_plan_and_a_prediction_of_0_3_0():
    plan, prediction = load("plan", "0.3.0"), load("prediction", "0.3.0")
    assert plan.share_that_fits("100MiB") == 0.75
    assert "batch: any with the others at their smallest, up to 5,580" in plan.to_text("100MiB")
    assert "142.1 MiB" in plan.to_html()
    assert "needs about 9.4 MiB on cpu" in str(prediction)


def test_a_traced_trial_and_a_report_of_0_3_0():
    [trial], report = load("trials", "0.3.0"), load("report", "0.3.0")
    assert (trial.peak_bytes, trial.config) == (790_548, {"width": 256, "batch": 64})
    assert "train.py:12  optimizer.step()" in str(trial.trace)
    assert report.stored_culprits[0].path == "rows"
    assert cp.Report.from_dict(report.to_dict()) == report
