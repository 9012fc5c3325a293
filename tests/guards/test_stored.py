"""What Ray stores by itself is in the report, wherever and whenever it was stored."""

import contextlib
import pickle

import pytest
import ray
import torch
from helpers import MIB, found, numbers
from ray import tune

import closure_probe as cp


def train(config, **data):
    return None


def stored_culprits(report):
    return [node.path for node in report.stored_culprits]


def mixed():
    return {
        "x": torch.ones(4 * MIB),
        "more": {"y": numbers(8), "z": ""},
        "rows": [0.5] * 200_000,
        "n": 1,
    }


def test_without_any_there_is_no_tree():
    report = cp.measure(train)
    assert (report.stored, report.stored_bytes, report.share_saves_bytes) == (None, 0, 0)
    assert "stored" not in report.to_dict()


@pytest.mark.slow
def test_before_ray_starts_with_findings(script):
    script("""
        import torch, ray, closure_probe as cp
        from ray import tune

        report = cp.measure(tune.with_parameters(lambda _, head: 0, head=torch.ones(2**22)[:9]))
        assert 2**24 < report.stored_bytes < 2**24 + 2000 and report.total_bytes < 10_000
        assert [finding.path for finding in report.findings] == ["head"]
        assert not ray.is_initialized()
    """)


@pytest.mark.parametrize("given", ["in a guard", "before it"])
def test_a_parameter_is_broken_down(cluster, given):
    with cp.guard() if given == "in a guard" else contextlib.nullcontext():
        trainable = tune.with_parameters(train, data=mixed(), rate=0.1)
    report = cp.measure(trainable)
    assert report.total_bytes < 10_000
    assert report.stored_bytes == pytest.approx(24 * MIB + 1_800_000, rel=0.001)
    assert stored_culprits(report) == ["data['x']", "data['more']['y']", "data['rows']"]
    assert report["data['x']"].bytes == pytest.approx(16 * MIB, rel=0.001)
    assert report.stored.shared_bytes == pytest.approx(8 * MIB, rel=0.001)
    assert report.share_saves_bytes == pytest.approx(16 * MIB, rel=0.001)
    for shown in (" ".join(str(report).split()), report.to_html()):
        assert "Each worker that loads this copies 17.7 MiB" in shown
        assert "would save each worker 16.0 MiB" in shown
    assert cp.Report.from_dict(report.to_dict()) == pickle.loads(pickle.dumps(report)) == report


def test_a_parameter_given_in_a_guard_keeps_its_findings(cluster):
    with cp.guard():
        trainable = tune.with_parameters(train, data={"head": torch.ones(MIB)[:9]})
    assert [path for _, path in found(cp.measure(trainable))] == ["data['head']"]


def test_a_stored_object_is_not_unpickled(cluster):
    class Touchy:
        def __setstate__(self, state):
            raise AssertionError

    held = Touchy()
    held.table = numbers(2)
    ref = ray.put(held)
    report = cp.measure(lambda: ref)
    assert stored_culprits(report) == ["ray.get(ref).table"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(2 * MIB),
        lambda: "x" * 2 * MIB,
        lambda: [(n,) for n in range(200_000)],
        lambda: [numbers(1 / 128) for _ in range(300)],
        lambda: {(1, 2): numbers(1), None: [[numbers(1)]]},
    ],
)
def test_any_object_has_the_size_that_ray_gives_it(cluster, make):
    ref = ray.put(make())
    report = cp.measure(lambda: ref)
    size = ray.experimental.get_local_object_locations([ref])[ref]["object_size"]
    assert report.stored_bytes == size
    assert cp.Report.from_dict(report.to_dict()) == report


def test_every_reference_counts_once_also_in_a_long_list(cluster):
    refs = [ray.put(bytes(10_000)) for _ in range(1500)]
    twice = refs + refs
    assert cp.measure(lambda: twice).stored_bytes == pytest.approx(15_000_000, rel=0.01)


def test_what_the_user_has_put_gets_no_offer_of_share(cluster):
    ref = ray.put(torch.ones(4 * MIB))
    report = cp.measure(lambda: ref)
    assert "copies 16.0 MiB" in str(report)
    assert "share=True" not in str(report)


def test_a_result_that_does_not_exist_yet_is_not_waited_for(cluster):
    ref = ray.remote(resources={"nowhere": 1})(lambda: 1).remote()
    [node] = cp.measure(lambda: ref).stored.children
    ray.cancel(ref)
    assert (node.path, node.bytes, node.summary) == (
        "ray.get(ref)",
        0,
        "its size is not known here",
    )


def test_a_diff_names_stored_growth(cluster):
    older, newer = (
        cp.measure(tune.with_parameters(train, data={"x": numbers(mib), "y": numbers(1)}))
        for mib in (1, 3)
    )
    assert [change.path for change in newer.diff(older).changes] == ["data['x']"]


def test_a_dry_run_sizes_both_kinds_and_has_a_budget(script, tmp_path):
    (tmp_path / "search.py").write_text(
        "import numpy as np, ray\nfrom ray import tune\nray.init()\n"
        "ref = ray.put({'table': np.ones(2**18)})\n"
        "tune.run(tune.with_parameters(lambda config, data: ref, data=np.ones(2**19)))"
    )
    source = "import sys\nfrom closure_probe.cli import main\nsys.exit(main())"
    done = script(source, "run", "--dry-run", "--stored-budget", "5MiB", "search.py", status=1)
    assert "the stored data is 6.0 MiB, over its budget of 5.0 MiB" in done.stderr
    assert "ray.get(ref)['table']" in done.stdout
