"""`repeated-argument`, on a real Ray."""

import gc

import pytest
import ray
import torch
from helpers import eventually, found, numbers, stored_mib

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


def worker_class():
    class Worker:
        def take(self, index, table):
            return index

    return ray.remote(num_cpus=0)(Worker)


@pytest.mark.filterwarnings("error::closure_probe.ClosureSizeWarning")
@pytest.mark.parametrize("on_oversize", ["raise", "warn"])
def test_one_inside_a_container_is_named_and_never_refused(cluster, caplog, on_oversize):
    table = numbers(2)
    jobs = ({"n": n, "parts": [(n, table)]} for n in range(7))
    (report,) = reports_on(jobs, budget="1MB", on_oversize=on_oversize)
    assert found(report) == [("repeated-argument", "table['parts'][0][1]")]
    assert caplog.text.count("has to call ray.get on it") == 1


def test_one_that_a_single_call_holds_often_is_no_repeat(cluster):
    assert reports_on([[numbers(2)] * 5]) == []


@pytest.mark.closure_budget("1MB")
def test_one_given_to_a_method_is_named_and_fails_no_marker(cluster):
    table = numbers(2)
    with cp.guard("1MB", "raise") as guard:
        worker = worker_class().remote()
        assert ray.get([worker.take.remote(n, table) for n in range(5)]) == [0, 1, 2, 3, 4]
    assert [(r.name, found(r)) for r in guard.reports[1:]] == [
        ("Worker.take", [("repeated-argument", "table")])
    ]


SHAPES = {
    "whole": (lambda table, n: table, lambda table: table),
    "nested": (lambda table, n: {"n": n, "data": (table,)}, lambda job: job["data"][0]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_share_stores_it_once_and_frees_it_with_the_last_call(cluster, shape):
    assert eventually(lambda: gc.collect() is None or stored_mib() < 20)  # earlier tests let go
    table, (wrap, _), before = numbers(20), SHAPES[shape], stored_mib()
    never_runs = ray.remote(resources={"nowhere": 1})(lambda job: 1)
    with cp.guard(share=True):
        waiting = [never_runs.remote(wrap(table, n)) for n in range(12)]
        assert 20 <= stored_mib() - before < 65  # it takes up to three calls to know what repeats
        while waiting:
            ray.cancel(waiting.pop())
        assert eventually(lambda: stored_mib() < before + 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_that_is_stored_once_is_never_stale(cluster, shape):
    table, (wrap, unwrap) = numbers(2), SHAPES[shape]

    class Reader:
        def read(self, job):
            return int(unwrap(job)[123_456])

    with cp.guard(share=True):
        task, actor = ray.remote(lambda job: Reader().read(job)), ray.remote(Reader).remote()
        results = []
        for n in range(9):
            table[123_456] = n // 3
            results += task.remote(wrap(table, n)), actor.read.remote(job=wrap(table, n))
    assert ray.get(results) == [0] * 6 + [1] * 6 + [2] * 6


def test_share_does_not_part_a_repeat_from_what_refers_to_it(cluster):
    model = torch.nn.Linear(1000, 500)
    optimizer = torch.optim.SGD(model.parameters())
    tied = ray.remote(lambda job: job[1].weight is job[2].param_groups[0]["params"][0])
    with cp.guard(share=True):
        assert all(ray.get([tied.remote((n, model, optimizer)) for n in range(5)]))
