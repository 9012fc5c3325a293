"""Each private name is removed in turn. Only its feature goes, with a warning that names it."""

import contextlib
import importlib
import threading
import warnings

import pandas as pd
import pytest
import ray
import torch
from helpers import arrived, culprits, examined, measured, numbers, scores
from ray import tune
from torch.utils.data import DataLoader

import closure_probe as cp
from closure_probe.capture.objects.describers import data_objects
from closure_probe.cluster.hooks import ENTRY_POINTS
from closure_probe.compat import (
    names,
    other_pools,
    python_internals,
    ray_core,
    ray_libraries,
    ray_remote,
    torch_code,
    torch_profiler,
    torch_tensors,
)

from .listed import ALL_NAMES, listed_in, removed

pytestmark = pytest.mark.slow

OF_CORE_AND_TUNE = listed_in(
    "ray_actors", "ray_core", "ray_remote", "ray_store", "ray_tune", "ray_workers"
)
OF_LIBRARIES = listed_in("ray_libraries")
OF_TRACING = torch_profiler.TRACING.names
OF_MEASURING = listed_in("torch_tensors", "pandas_blocks")
OF_REPAIR = [*listed_in("torch_code"), *python_internals.SEMAPHORES.names]
TO_SEE_TASKS = {ray_remote.SUBMIT_TASK, ray_remote.SUBMIT_ACTOR, *ray_remote.NEEDED_TO_MEASURE}


@contextlib.contextmanager
def lost(name):
    """Remove `name`, and expect a warning about it from the block."""
    if names.missing([name]):
        pytest.skip("this release lacks the library")
    checks = torch_tensors._works, data_objects._can_read_blocks
    try:
        with removed(name), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for check in checks:
                check.cache_clear()
            yield
    finally:
        for check in checks:
            check.cache_clear()
    assert any(name in str(each.message) for each in caught if each.category is RuntimeWarning)


def test_these_tests_remove_every_name():
    removals = {*OF_CORE_AND_TUNE, *OF_LIBRARIES, *OF_TRACING, *OF_MEASURING, *OF_REPAIR}
    only_read_from_files = listed_in("pickled_names")
    removals.update(other_pools.NAMES, python_internals._RUNPY_NAMES)
    removals.update(python_internals.COMPRESSED.names)
    assert removals.union(only_read_from_files) == set(ALL_NAMES)


@pytest.mark.parametrize("name", OF_CORE_AND_TUNE)
def test_a_guard_still_refuses_without_a_name_of_rays(cluster, name):
    data = numbers(1)
    ref = ray.put(data)
    train = tune.with_parameters(lambda config, extra: (data, ref), extra=5)
    task, actor = ray.remote(lambda: data), ray.remote(type("Actor", (), {"data": data}))
    submissions = [] if name in TO_SEE_TASKS else [task.remote, actor.remote]
    submissions += [] if name == ray_core.CONNECTION else [lambda: tune.run(lambda config: data)]
    with lost(name), cp.guard("100kB", "raise"):
        assert culprits(cp.measure(train)) == ["data"]
        for submit in submissions:
            with pytest.raises(cp.ClosureTooLargeError):
                submit()


@pytest.mark.parametrize("name", ray_libraries.UNWRAPPING.names)
def test_an_application_is_measured_whole_where_it_cannot_be_unwrapped(name):
    serve = pytest.importorskip("ray.serve")
    application = serve.deployment(type("Model", (), {})).bind(numbers(1))
    with lost(name):
        assert cp.measure(application).subject != "deployment"


@pytest.mark.parametrize("name", sorted({*OF_LIBRARIES} - {*ray_libraries.UNWRAPPING.names}))
def test_a_name_of_one_library_costs_no_other(cluster, name):
    for each in ENTRY_POINTS.values():
        with contextlib.suppress(ImportError):
            importlib.import_module(each.module)
    with lost(name), cp.guard(0, "raise"), pytest.raises(cp.ClosureTooLargeError):
        ray.remote(lambda: 1).remote()


@pytest.mark.parametrize("on_oversize", ["warn", "offload"])
@pytest.mark.parametrize(
    "name",
    ["ray._private.state:actors", "ray._private.ray_constants:KV_NAMESPACE_FUNCTION_TABLE"],
)
def test_a_task_that_cannot_be_offloaded_runs_on_plain_ray(cluster, name, on_oversize):
    data = numbers(1)
    with lost(name), cp.guard("100kB", on_oversize), pytest.warns(cp.ClosureSizeWarning) as caught:
        assert ray.get(ray.remote(lambda: data[5]).remote()) == 5
    assert (name in str(caught.pop(cp.ClosureSizeWarning).message)) == (on_oversize == "offload")


def test_a_trainable_that_cannot_be_offloaded_runs_on_plain_ray(cluster, monkeypatch):
    reporter = importlib.import_module("ray.tune.progress_reporter")
    monkeypatch.setattr(reporter, "_detect_progress_metrics", lambda trainable: None)
    data = numbers(1)
    with (
        pytest.warns(RuntimeWarning, match="cannot offload, repair or trace trainables"),
        cp.guard("100kB", repair=True, trace_memory=True),
        pytest.warns(cp.ClosureSizeWarning, match="_progress_metrics"),
    ):
        assert scores(lambda config: {"score": data[config["n"]]}, config={"n": 7}) == [7]


@pytest.mark.parametrize("name", OF_TRACING)
def test_a_step_runs_without_a_name_of_torchs(name):
    weight = torch.ones(4, requires_grad=True)
    with lost(name), cp.trace_memory() as trace:
        (weight * 3).sum().backward()
    assert weight.grad.tolist() == [3] * 4
    assert name in trace.gaps[0]
    assert not torch_profiler.is_profiling()


def test_a_prediction_says_which_name_it_lacks():
    name = "torch:_C._profiler._RecordFunctionFast"
    with removed(name), pytest.raises(cp.ClosureProbeError, match=name):
        cp.predict_memory(lambda size: lambda: torch.ones(size), 1000)


@pytest.mark.parametrize("name", OF_MEASURING)
def test_measuring_goes_on(name):
    held = {"data": numbers(1), "net": torch.nn.Linear(2, 2), "frame": pd.DataFrame({"a": [1]})}
    held["sparse"] = torch.eye(2).to_sparse()
    held["storage"] = torch.ones(1).__reduce_ex__(5)[1][0]
    with lost(name):
        assert cp.measure(held, memory=True).root.children[0].path == "obj['data']"


def test_tensors_are_still_counted_and_sent_where_storages_cannot_be_read(monkeypatch):
    monkeypatch.setattr(torch_tensors, "STORAGES", names.Feature("do so", ("torch:_gone",)))
    net = torch.nn.Linear(300, 300)
    with pytest.warns(RuntimeWarning, match="torch:_gone"):
        assert culprits(measured(lambda config: net)) == ["net"]
    assert torch.equal(arrived(net)[0].weight, net.weight)


@pytest.mark.parametrize("name", OF_REPAIR)
def test_the_other_repairs_go_on(name):
    held = {"lock": threading.Lock(), "semaphore": threading.BoundedSemaphore()}
    held["loader"] = DataLoader(range(4))
    if name in torch_code.COMPILED.names:
        held["compiled"] = torch.compile(lambda x: x, backend="eager")
    if name in torch_code.SCRIPTED.names:
        held["scripted"] = torch.jit.script(torch.nn.ReLU())
    with lost(name):
        report = examined(held, repair=True).report
    assert "obj['lock']" in report.rebuilt
    assert ("obj['semaphore']" in report.left_behind) == name.startswith("threading")


@pytest.mark.parametrize("name", python_internals.COMPRESSED.names)
def test_a_compressed_file_is_left_behind(name, tmp_path):
    module = importlib.import_module(name.partition(":")[0])
    (tmp_path / "corpus").write_bytes(module.compress(b"abc"))
    with module.open(tmp_path / "corpus") as file, lost(name):
        assert examined({"file": file}, repair=True).report.left_behind == ("obj['file']",)


@pytest.mark.parametrize("name", other_pools.NAMES)
def test_a_guard_needs_no_name_of_other_pools(name, caplog):
    pytest.importorskip(name.partition(":")[0])
    with removed(name), cp.guard():
        pass
    assert not caplog.text


@pytest.mark.parametrize("name", python_internals._RUNPY_NAMES)
def test_a_module_is_still_run(name, tmp_path, monkeypatch, capsys):
    (tmp_path / "greeter.py").write_text("print(__name__)")
    monkeypatch.syspath_prepend(tmp_path)
    with lost(name):
        python_internals.run_as_main("greeter", sets_argv=True)
    assert capsys.readouterr().out == "__main__\n"
