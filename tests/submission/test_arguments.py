"""`repeated-argument`, on a real Ray."""

import pytest
import ray
import torch
from helpers import found, numbers

import closure_probe as cp


def reports_on(values, **settings):
    task = ray.remote(lambda index, table: index)
    with cp.guard(**settings) as guard:
        for index, value in enumerate(values):
            ray.get(task.remote(index, value) if index % 2 else task.remote(index, table=value))
    return guard.reports[1:]


@pytest.mark.parametrize(
    "table",
    [numbers(2), {"x": torch.ones(2**19)}, [0.5] * 200_000, bytes(2**21)],
    ids=lambda table: type(table).__name__,
)
def test_one_report_whose_fix_works(cluster, caplog, table):
    (report,) = reports_on([table] * 7)
    assert found(report) == [("repeated-argument", "table")]
    assert report.findings[0].saves_bytes > 1.5e6
    assert caplog.text.count("ray.put(table)") == 1
    assert reports_on([ray.put(table)] * 7) == []


def test_no_report_on_what_is_small_new_or_changing(cluster):
    def changing(table):
        for step in range(7):
            table[1000] = step
            yield table

    assert reports_on([{"rate": 1}] * 7) == []
    assert reports_on(numbers(2) + step for step in range(12)) == []
    assert reports_on(changing(numbers(2))) == []


def test_the_other_outcomes_apply_over_the_budget(cluster):
    table = numbers(2)
    with pytest.raises(cp.ClosureTooLargeError, match="same table in each call"):
        reports_on([table] * 3, budget="1MB", on_oversize="raise")
    with pytest.warns(cp.ClosureSizeWarning, match="repeated-argument"):
        reports_on([table] * 3, budget="1MB", on_oversize="warn")
    assert len(reports_on([table] * 3, on_oversize="raise")) == 1
