"""Repair and advice on what people really capture."""

import collections
import importlib
import pickle
import sys
import threading

import numpy as np
import pytest
import ray
import torch

import closure_probe as cp


def sent(obj):
    return pickle.loads(pickle.dumps(cp.portable(lambda: obj)))()


def said(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


@pytest.mark.slow
def test_a_datapipe_with_a_lambda_keeps_its_data(script):
    script("""
        import pickle, sys, warnings
        sys.modules["dill"] = None
        import closure_probe as cp
        from torch.utils.data import DataLoader
        from torch.utils.data.datapipes.iter import IterableWrapper

        warnings.simplefilter("ignore")
        rows = IterableWrapper([1, 2]).map(lambda n: 2 * n)
        loader = DataLoader(rows, None)
        assert pickle.loads(pickle.dumps(cp.portable(lambda: list(loader))))() == [2, 4]
    """)


@pytest.mark.parametrize("view", ["keys", "values", "items"])
@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_a_dict_view_arrives_as_on_ray(cls, view):
    view = getattr(cls(a=1), view)()
    assert repr(sent(view)) == repr(pickle.loads(ray.cloudpickle.dumps(view)))


def test_a_class_that_refuses_to_be_pickled_is_not_opened():
    class Secret:
        def __getstate__(self):
            raise TypeError("cannot pickle a secret")

    with pytest.raises(RuntimeError, match="left it behind"):
        bool(sent(Secret()))


@pytest.mark.slow
@pytest.mark.integration
def test_a_lightgbm_dataset_that_has_trained():
    lightgbm = pytest.importorskip("lightgbm")
    x = np.random.default_rng(0).random((200, 3))

    def fitted(data):
        return lightgbm.train({"verbose": -1}, data, 3).predict(x).tolist()

    kept, freed = (lightgbm.Dataset(x, x[:, 0], free_raw_data=free) for free in (False, True))
    assert fitted(kept) == fitted(freed) == fitted(sent(kept))
    with pytest.raises(RuntimeError, match="free_raw_data=False"):
        sent(freed).construct()


@pytest.mark.parametrize("base", [SystemExit, StopIteration, OSError, ImportError, ValueError])
def test_a_rebuilt_exception_keeps_its_slots(base):
    class Stop(base):
        __slots__ = ("message", "step")

        def __init__(self, first, second, reason):
            super().__init__(first, second)
            self.message, self.step = reason, None

    def seen(error):
        names = ("args", "code", "value", "errno", "strerror", "msg", "message", "step")
        return str(error), [getattr(error, name, "unset") for name in names]

    assert seen(sent(error := Stop(3, "four", "diverged"))) == seen(error)


@pytest.mark.parametrize(
    ("answer", "loads"),
    [(lambda: (n for n in []), False), (lambda: None, False), (lambda: lambda state: None, True)],
)
def test_a_getattr_that_answers_every_name(answer, loads):
    class Columns:
        def __getattr__(self, name):
            if name in ("__getstate__", "__getnewargs_ex__", "__getnewargs__"):
                raise AttributeError(name)
            return answer()

    (columns := Columns()).rows = [1]
    assert bool(cp.measure(lambda: columns).paths_with("unloadable")) is not loads
    if not loads:
        with pytest.raises(TypeError, match="not callable"):
            pickle.loads(ray.cloudpickle.dumps(columns))
        assert sent(columns).rows == [1]


@pytest.mark.parametrize("items", [{"rate": 2}, [1, 2]])
def test_a_container_whose_getattr_answers_every_name(items):
    class Lenient(type(items)):
        def __getattr__(self, name):
            if name == "__getstate__":  # Python 3.10 asks for it
                raise AttributeError(name)

    (lenient := Lenient(items)).name = "first"
    copy = sent(lenient)
    assert (copy, copy.name) == (items, "first")


class Box:
    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    "hold",
    [
        Box,
        lambda row: Box(Box({"x": row})),
        lambda row: lambda: row,
        lambda row: torch.utils.data.TensorDataset(row),
        lambda row: collections.UserDict(x=row),
    ],
)
def test_views_are_found_whatever_holds_them(hold):
    items = [hold(row) for row in torch.zeros(170, 1500)]
    report = cp.measure(lambda: items)
    [finding] = [each for each in report.findings if each.code == "oversized-view"]
    assert finding.path == "items"
    assert finding.saves_bytes > 0.9 * report.total_bytes


def test_plain_data_that_only_cloudpickle_takes(script):
    script("""
        import closure_probe as cp
        [note] = cp.measure({"rows": [1], "key": lambda row: row}).notes
        assert "pickler='pickle'" in note
        assert not cp.measure({"rows": [1]}).notes
    """)


@pytest.mark.parametrize(
    ("launch", "is_sent"),
    [("tune.run(train)", True), ("main()", True), ("train({})", False), ("tune.run(len)", False)],
)
def test_a_budget_sees_what_a_script_would_send(
    tmp_path, monkeypatch, closure_budget, launch, is_sent
):
    (tmp_path / "launched.py").write_text(
        "ROWS = bytes(100_000)\n"
        "def train(config):\n    return len(ROWS)\n"
        "def main():\n    Tuner(train).fit()\n"
        f"if __name__ == '__main__':\n    {launch}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    report = closure_budget(importlib.import_module("launched").train)
    del sys.modules["launched"]
    assert (report.total_bytes > 100_000) is is_sent


class Searcher:
    def save(self):
        state = vars(self).copy()
        return pickle.dumps(state)


@pytest.mark.parametrize(
    ("send", "path"),
    [
        (lambda model: ray.put(model), "model.parts[1]"),
        (lambda model: pickle.dumps(model), "model.parts[1]"),
        (lambda model: torch.save(model, "/dev/null"), "model.parts[1]"),
        (lambda model: model.save(), "state['parts'][1]"),
    ],
)
def test_a_pickling_error_that_leaves_a_guard_has_its_path(cluster, send, path):
    (model := Searcher()).parts = [0, threading.Lock()]
    with pytest.raises(TypeError) as plain:
        send(model)
    with pytest.raises(TypeError) as guarded, cp.guard(), cp.guard():
        send(model)
    assert guarded.type is plain.type
    assert said(guarded.value).count(f"  {path}: It cannot be pickled") == 1


def test_any_other_error_is_left_alone():
    with pytest.raises(TypeError) as caught, cp.guard():
        raise TypeError("cannot pickle this")
    assert said(caught.value) == "cannot pickle this"


def test_a_dict_view_is_told_to_be_a_list():
    [finding] = cp.measure(Box({"a": 1}.items()), pickler="pickle").findings
    assert finding.fix.startswith(f"Keep list({finding.path}) in its place.")


def test_a_module_that_was_loaded_twice(tmp_path, monkeypatch):
    (tmp_path / "twice.py").write_text("def work(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    box = Box((module := importlib.import_module("twice")).work)
    importlib.reload(module)
    [finding] = cp.measure(box, pickler="pickle").findings
    del sys.modules["twice"]
    assert "was loaded twice" in finding.fix
    assert "top level" not in finding.fix
