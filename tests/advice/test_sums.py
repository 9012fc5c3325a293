"""Local copies come first, and the advice says what would remain."""

import re
import threading

import numpy as np
import pytest
import ray.tune  # noqa: F401  (with it, the advice is for Ray's users)
import torch
from helpers import cloudpickle, found

import closure_probe as cp

from .mistakes import noise


def said(report):
    return " ".join(report.to_text(None).split())


class Reader:
    def __init__(self):
        self.folder, self.config, self.table = "rows", {"skip": 2}, noise(2_000_000, 0)

    def reads_light_attributes(self):
        return lambda config: self.folder * self.config["skip"] * config["times"]

    def assigns(self):
        def count(config):
            self.folder = "other"

        return count

    def calls_a_method(self):
        return lambda config: self.assigns()

    def reads_the_weight(self):
        return lambda config: self.table

    def passes_it_on(self):
        return lambda config: (self.folder, self)


@pytest.mark.parametrize("has_lock", [False, True])
def test_the_printed_lines_give_the_same_result_and_the_promised_size(has_lock):
    reader = Reader()
    reader.lock = threading.Lock() if has_lock else None
    report = cp.measure(original := reader.reads_light_attributes())
    lines = re.match("Put `(.*?)` above the lambda", report.findings[0].fix)[1]
    exec(lines, scope := {"self": reader})
    mended = eval("lambda config: folder * self_config['skip'] * config['times']", scope)
    sent = cloudpickle.dumps(mended)
    assert cloudpickle.loads(sent)({"times": 3}) == original({"times": 3})
    assert report.remaining_bytes == pytest.approx(len(sent), abs=500)
    assert "which is within the usual budget" in said(report)


@pytest.mark.parametrize("make", ["assigns", "calls_a_method", "reads_the_weight", "passes_it_on"])
def test_local_copies_are_not_offered_where_they_would_not_do(make):
    assert "Put `" not in said(cp.measure(getattr(Reader(), make)()))


def test_an_attribute_that_leads_back_to_its_object_is_no_way_out():
    reader = Reader()
    reader.config["owner"] = reader
    assert "Put `" not in said(cp.measure(reader.reads_light_attributes()))


def test_fixes_that_are_not_enough_say_so():
    table = noise(8_000_000, 1)
    half = table[:4_000_000]
    report = cp.measure(lambda config: (table, half))
    assert report.remaining_bytes == pytest.approx(table.nbytes, rel=0.001)
    assert "not enough: about 61.0 MiB would remain, still over the usual budget" in said(report)
    assert "and the 47.6 MiB that Ray takes" in said(report)
    assert "not enough" in report.to_html()
    assert cp.Report.from_dict(report.to_dict()) == report


def test_a_saving_inside_another_counts_once():
    reader = Reader()
    reader.extra = [torch.from_numpy(noise((1000, 1000), 2))[0]]
    report = cp.measure(lambda config: (reader.table, reader.reads_the_weight()))
    assert found(report) == [("unread", "reader.extra"), ("oversized-view", "reader.extra[0]")]
    assert report.remaining_bytes == pytest.approx(reader.table.nbytes, rel=0.001)


def test_no_fix_needs_what_another_takes_away():
    reader = Reader()
    reader.folder = reader.table[:1_000_000]
    assert found(cp.measure(lambda config: reader.folder)) == [("unread", "reader.table")]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: [f"{n:99}" for n in range(120_000)], "is made of Python objects"),
        (lambda: np.arange(1_500_000.0).astype(object), "is made of Python objects"),
        (lambda: [torch.rand(3000) for _ in range(1000)], "holds arrays or tensors that are under"),
    ],
)
def test_what_is_not_shared_says_why(make, reason):
    data = make()
    assert f"none of data. data {reason}" in said(cp.measure(lambda config: data))
