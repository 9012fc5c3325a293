"""Repaired code on a real Ray, at each entry point."""

import importlib
import logging
import sys
import threading
import types
import warnings

import pytest
import ray
from helpers import found, numbers, scores
from ray import tune

import closure_probe as cp


def messy_model(mib=0):
    class Model:
        def train(self, config):
            with self.lock:
                return {"score": len(self.data) + 1}

        def read(self, config):
            return {"score": next(self.stream)}

    model = Model()
    model.lock, model.stream, model.data = threading.Lock(), (n for n in ()), numbers(mib)
    return model


@pytest.mark.parametrize("mib", [0, 11])
def test_a_trainable_of_any_size(cluster, caplog, mib):
    with cp.guard(repair=True) as guard, caplog.at_level(logging.WARNING, "closure_probe"):
        assert scores(messy_model(mib).train) == [mib * 2**17 + 1]
    assert caplog.text.count("rebuilds self.lock; and leaves behind self.stream") == 1
    assert (guard.reports[0].rebuilt, guard.reports[0].left_behind) == (
        ("self.lock",),
        ("self.stream",),
    )


def test_a_probe_in_a_tuner_names_what_its_trial_used(cluster):
    (result,) = tune.Tuner(cp.probe(messy_model().read, repair=True)).fit()
    assert "self.stream (generator) cannot be used" in str(result.error)


def test_a_registered_class_with_unpicklable_attributes(cluster):
    class Counter(tune.Trainable):
        lock, stream, table = threading.RLock(), (n for n in ()), numbers(11)

        def step(self):
            with self.lock:
                return {"score": repr(self.table), "done": True}

    with cp.guard(on_oversize="raise", repair=True, leave=["self.table"]):
        tune.register_trainable("counter", Counter)
        assert scores("counter") == ["<left behind: self.table (ndarray)>"]
    assert len(Counter.table) == 11 * 2**17


def test_without_repair_the_error_offers_it(cluster):
    with pytest.raises(cp.UnpicklableCaptureError, match="Pass repair=True"), cp.guard():
        scores(messy_model().train)


def test_tasks_and_actors(cluster):
    model = messy_model()

    @ray.remote(num_cpus=0)
    def inner():
        return model.train({})["score"]

    @ray.remote(num_cpus=0)
    def outer(depth):
        return ray.get(outer.remote(depth - 1) if depth else inner.remote()) + 1

    @ray.remote(num_cpus=0, max_restarts=1)
    class Reader:
        stream = model.stream

        def read(self):
            return next(self.stream)

    with cp.guard(repair=True):
        assert ray.get(outer.remote(1)) == 3
        reader = Reader.options(name="reader", lifetime="detached").remote()
    with pytest.raises(RuntimeError, match=r"self\.stream"):
        ray.get(reader.read.remote())
    ray.kill(reader)


def test_a_pattern_that_matches_nothing_warns_once(cluster):
    table = numbers(1)
    with cp.guard(leave=["tabel", "table"]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert "left behind" in ray.get(ray.remote(lambda: repr(table)).remote())
        ray.get(ray.remote(lambda: 1).remote())
    (said,) = (str(each.message) for each in caught if each.category is cp.ClosureSizeWarning)
    assert said == "The pattern tabel in leave= matches nothing in lambda. Did you mean table?"


def test_values_given_to_with_parameters(cluster):
    def train(config, trainer, rows):
        with trainer["trackers"][0]:
            return {"score": repr(rows)}

    values = {"trainer": {"trackers": [threading.RLock()]}, "rows": (n for n in ())}
    with cp.guard(), pytest.raises(cp.UnpicklableCaptureError, match=r"trainer\['trackers'\]\[0\]"):
        tune.with_parameters(train, **values)
    with cp.guard("1kB", "raise") as guard:
        tune.with_parameters(train, trainer=numbers(1))
    assert guard.reports == []
    with cp.guard(repair=True):
        assert scores(tune.with_parameters(train, **values)) == ["<left behind: rows (generator)>"]


def test_an_environment_creator(cluster):
    from ray.tune import registry

    model = messy_model(2)
    with cp.guard("1MB", "raise", repair=True):
        with pytest.raises(cp.ClosureTooLargeError, match=r"(?s)environment creator.*self\.data"):
            tune.register_env("maze", model.train)
        tune.register_env("maze", messy_model().train)
    assert registry._global_registry.get(registry.ENV_CREATOR, "maze")({}) == {"score": 1}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes a package where only this process looks, and imports it."""

    def forget():
        for name in [name for name in sys.modules if name.startswith(("project", "units"))]:
            del sys.modules[name]

    def write(gain):
        forget()
        folder = tmp_path / f"version{gain}"
        (folder / "project" / "parts").mkdir(parents=True)
        (folder / "units.py").write_text(f"import threading\nLOCK, GAIN = threading.Lock(), {gain}")
        (folder / "project" / "__init__.py").write_text("")
        (folder / "project" / "parts" / "late.py").write_text("from units import GAIN")
        (folder / "project" / "model.py").write_bytes(
            "# coding: latin-1\r\nclass Net:\r\n    name = 'é'\r\n"
            "def train(config):\r\n    from .parts import late\r\n"
            "    return {'score': late.GAIN, 'net': Net()}\r\n".encode("latin-1")
        )
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("project.model"), folder

    yield write
    forget()


def test_a_module_that_workers_lack_is_named_before_the_run_and_in_the_error(cluster, package):
    train = package(1)[0].train
    with cp.guard() as guard, pytest.raises(Exception, match="load train: ModuleNotFoundError"):
        # Its own variables give it a worker that no earlier test has sent the package to.
        ray.get(ray.remote(runtime_env={"env_vars": {"A": "1"}})(lambda: train({})).remote())
    assert found(guard.reports[0]) == [("unloadable", "train")]


def test_a_runtime_env_that_has_it_is_no_alarm(cluster, package):
    model, folder = package(2)
    task = ray.remote(runtime_env={"env_vars": {"PYTHONPATH": str(folder)}})(
        lambda: model.train({})
    )
    with cp.guard() as guard:
        assert ray.get(task.remote())["score"] == 2
    assert [report.findings for report in guard.reports] == [()]


def test_a_module_is_sent_with_its_imports_and_replaces_an_earlier_one(cluster, package):
    for gain in (3, 4):
        model, folder = package(gain)
        task = ray.remote(lambda net, train=model.train: (train({}), net.name))
        with cp.guard(repair=True) as guard:
            submitted = task.remote(model.Net())
        folder.rename(folder.with_suffix(".gone"))  # as on another machine
        result, name = ray.get(submitted)
        assert (result["score"], type(result["net"]), name) == (gain, model.Net, "é")
        assert guard.reports[0].rebuilt == ("module project", "module units")


def test_a_module_without_a_source_travels_by_value(cluster, monkeypatch):
    module = types.ModuleType("made_in_memory")
    exec("GAIN = 6\ndef train(config): return {'score': GAIN}", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with cp.guard(repair=True):
        assert scores(module.train) == [6]


@pytest.mark.long
def test_the_command_repairs_a_script_that_has_not_started_ray(script, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "far.py").write_text("def one(): return 1")
    (tmp_path / "near.py").write_text("def two(): return 2")
    (tmp_path / "search.py").write_text("""if True:
        import functools, sys, threading
        sys.path.insert(0, "library")
        import far, near, closure_probe as cp
        from ray import tune

        four, unused = functools.cache(lambda: 4), [0]
        def train(config, lock):
            assert "left behind" in repr(unused)
            assert "closure_probe" not in sys.modules
            return {"score": far.one() + near.two() + four() + lock.acquire()}

        assert sorted(cp.measure([far, near]).paths_with("unloadable")) == ["obj[0]"]
        (trial,) = tune.run(tune.with_parameters(train, lock=threading.Lock()), verbose=0).trials
        print("score", trial.last_result["score"])
    """)
    done = script("""
        from closure_probe.cli import main
        main(["run", "--repair", "--leave", "unused", "search.py"])
    """)
    assert "score 8" in done.stdout
