"""A fix changes only the user's own code."""

import importlib
import sys
import threading

import pytest
import ray.tune  # noqa: F401  (with it, the advice is for Ray's users)
import torch
from helpers import arrived, cloudpickle, found

import closure_probe as cp

LIBRARY = """
import threading

fetch_lock = threading.Lock()

def validator(n):
    def check():
        with fetch_lock:
            return n
    return check

def _hidden():
    return lambda: fetch_lock.locked()

def as_dataset():
    class Rows:
        pass
    return Rows()

def add_hook(model):
    model.register_forward_hook(lambda *_: None)

class Settings:
    __slots__ = ("__dict__", "_inner")
    def __init__(self, inner):
        self._inner = inner
    def __getattr__(self, name):
        return getattr(self._inner, name)

class Pipeline:
    def __init__(self, *steps):
        self.steps = list(steps)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package in a site folder, which workers would find."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "suite.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    yield importlib.import_module("suite")
    del sys.modules["suite"]


def only_fix(obj, **options):
    [finding] = cp.measure(obj, **options).findings
    return finding.fix


def test_a_librarys_closure_is_told_by_the_call_that_made_it(library):
    checks = [library.validator(n) for n in range(3)]
    fix = only_fix(lambda config: checks)
    assert fix.startswith("It comes from suite's validator(). Make that call inside the trainable")


def test_a_private_maker_is_not_named(library):
    check = library._hidden()
    assert only_fix(lambda config: check).startswith("It comes from inside suite. Create check")


def test_a_librarys_local_class_and_hook_are_not_to_be_moved(library):
    library.add_hook(model := torch.nn.Linear(1, 1))
    assert "suite's add_hook()" in only_fix(model, pickler="pickle")
    assert "suite's as_dataset()" in only_fix([library.as_dataset()], pickler="pickle")


def test_a_librarys_global_is_to_be_imported_in_the_worker(library):
    fetch_lock = library.fetch_lock
    assert "`from suite import fetch_lock`" in only_fix(lambda config: fetch_lock)


def test_a_variable_is_not_to_be_set_to_none():
    lock = threading.Lock()
    assert only_fix(lambda config: lock).startswith("Create lock inside the trainable")


def test_an_object_is_to_be_dropped_under_all_of_its_names():
    held = {"first": threading.Lock()}
    held["second"] = held["first"]
    assert "Set held['first'] and held['second'] to None" in only_fix(lambda config: held)


def test_a_missing_module_is_found_at_the_object_that_needs_it(library, tmp_path, monkeypatch):
    (tmp_path / "own_steps.py").write_text("class Scale:\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    pipeline = library.Pipeline(len, importlib.import_module("own_steps").Scale())
    try:
        assert found(cp.measure(lambda config: pipeline)) == [("unloadable", "pipeline.steps[1]")]
    finally:
        del sys.modules["own_steps"]


def test_a_wrapper_with_slots_is_known_not_to_load_and_is_rebuilt(library):
    settings = library.Settings(3 + 4j)
    settings.extra = 5
    with pytest.raises(RecursionError):
        cloudpickle.loads(cloudpickle.dumps(settings))
    assert only_fix(lambda config: settings).startswith("Create settings inside the trainable")
    loaded, _ = arrived([settings])
    assert (loaded[0].imag, loaded[0].extra) == (4, 5)


def test_the_users_own_wrapper_loads_once_its_fix_is_applied():
    class Wrapper:
        def __init__(self):
            self.inner = 3 + 4j

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Mended(Wrapper):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.inner, name)

    assert 'if name.startswith("__"): raise AttributeError(name)' in only_fix([Wrapper()])
    assert cloudpickle.loads(cloudpickle.dumps(Mended())).imag == 4


def test_a_getattr_that_never_gives_up_on_a_blank_instance_is_unloadable():
    class Retrying:
        def __init__(self):
            self.inner = self.name = 1

        def __getattr__(self, name):
            try:
                return getattr(self.inner, name)
            except RecursionError:
                raise AttributeError(self.name) from None

    assert [finding.code for finding in cp.measure([Retrying()]).findings] == ["unloadable"]
    assert cp.measure([torch.ops.aten.add]).paths_with("unpicklable") == ["obj[0]"]


def test_a_dask_client_is_never_to_be_created_in_a_worker():
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=0, host="127.0.0.1", dashboard_address=None) as client:
        fix = only_fix(lambda config: client.submit(len, ""))
        left, _ = arrived({"client": client})
    with pytest.raises(RuntimeError) as caught:
        left["client"].submit(len, "")
    assert "send only its results" in fix
    assert "send only its results" in str(caught.value)
    assert "reate" not in fix + str(caught.value)
