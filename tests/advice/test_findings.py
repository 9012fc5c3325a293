"""Each finding appears where it should, stays away where it should not, and its fix works."""

import queue
import threading
import types

import numpy as np
import pytest
import ray
import torch
from helpers import MIB, assert_adds_up, culprits, found, found_anywhere, measured, numbers
from ray import tune
from torch import nn
from torch.utils.data import TensorDataset

import closure_probe as cp


def assert_fixed_by(fix, train, code, path):
    """Applying the fix removes the finding, and saves what it promised."""
    before = measured(train)
    [finding] = [f for f in before.findings if f.code == code]
    assert finding.path == path
    fix()
    after = measured(train)
    assert found(after, code) == []
    assert before.total_bytes - after.total_bytes == pytest.approx(finding.saves_bytes, rel=0.02)
    assert finding.saves_bytes > 0


class Search:
    def __init__(self):
        self.used, self.history = numbers(1), numbers(2)

    @property
    def features(self):
        return self.used

    def score(self):
        return sum(self.features[n] for n in range(3))

    def train(self, config):
        return self.score()

    def plot(self):
        return self.history


def test_unread():
    search = Search()
    fix = lambda: setattr(search, "history", None)  # noqa: E731
    assert_fixed_by(fix, search.train, "unread", "self.history")


def test_unread_through_a_closure_and_through_probe():
    search = Search()
    assert found(measured(lambda config: search.train(config))) == [("unread", "search.history")]
    assert found(measured(cp.probe(search.train))) == [("unread", "self.history")]


@pytest.mark.parametrize(
    "body",
    [
        "return self.plot()",
        "return print(self)",
        "return getattr(self, config['name'])",
        "return vars(self)",
        "return self.__dict__",
        "alias = self; return alias.history",
        "return [self.history for _ in config]",
        "return (lambda: self.plot())()",
        "return super().plot()",
        "return Search.plot(self)",
        "return eval('self.history')",
        "return locals()",
        "return f'{self}'",
        "return self[0]",
        "return self.score.__self__",
        "self.history += 1",
        "yield self",
        "return config.get('a', self).history",
        "return (self if config else config).history",
    ],
)
def test_unread_says_nothing_where_the_attribute_could_be_read(body):
    namespace = {"Search": Search}
    exec(f"class Sub(Search):\n    def train(self, config): {body}", namespace)
    assert "self.history" not in found(cp.measure(namespace["Sub"]().train), "unread")


def test_unread_says_nothing_where_another_object_leads_back():
    search = Search()
    for others in (0, 5000):
        search.used = [*range(others), search]
        assert found(measured(search.train), "unread") == []


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(2),
        lambda: TensorDataset(torch.rand(MIB)),
        lambda: {"images": [np.full(500, n) for n in range(2000)]},
    ],
)
def test_already_passed_through_with_parameters(cluster, make):
    search = Search()
    search.history = make()
    train = tune.with_parameters(search.train, data=search.history)
    assert_fixed_by(
        lambda: setattr(search, "history", None), train, "already-passed", "self.history"
    )


def test_already_passed_through_put(cluster):
    held = {"model": nn.Linear(512, 512), "other": nn.Linear(512, 512)}
    ref = ray.put(held["model"])
    train = lambda config: (ref, held)  # noqa: E731
    assert_fixed_by(lambda: held.update(model=None), train, "already-passed", "held['model']")


def test_other_data_of_the_same_shape_is_not_already_passed(cluster):
    test_data = numbers(1) + 1
    train = tune.with_parameters(lambda config, data: test_data, data=numbers(1))
    assert found(measured(train)) == []


def test_oversized_view(device):
    held = {"window": torch.zeros(MIB)[:100]}
    fix = lambda: held.update(window=held["window"].clone())  # noqa: E731
    assert_fixed_by(fix, lambda config: held, "oversized-view", "held['window']")


def test_many_oversized_views_are_one_finding(device):
    rows = list(torch.zeros(50, 2000))

    def fix():
        rows[:] = [row.clone() for row in rows]

    assert_fixed_by(fix, lambda config: rows, "oversized-view", "rows")


def test_duplicate_storage(device):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    held = {"best": model.state_dict()}
    train = lambda config: (held, model)  # noqa: E731
    assert_fixed_by(lambda: held.update(best=None), train, "duplicate-storage", "held['best']")


def test_tied_weights_and_numpy_slices_are_fine(device):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    model[1].weight = model[0].weight
    part = numbers(8)[:100]
    assert found_anywhere(measured(lambda config: (model, part))) == []


def test_rnn_flat_weights(device):
    rnn = nn.LSTM(64, 64, num_layers=2, bidirectional=True)
    flat = nn.utils.parameters_to_vector(rnn.parameters()).detach()
    nn.utils.vector_to_parameters(flat, rnn.parameters())
    train = lambda config: rnn  # noqa: E731
    assert found_anywhere(measured(train)) == [("rnn-flat-weights", "rnn")]
    assert "rnn.flatten_parameters()" in cp.measure(train).findings[0].fix

    def fix():
        for p in rnn.parameters():
            p.data = p.data.cpu().clone()

    assert_fixed_by(fix, train, "rnn-flat-weights", "rnn")


@pytest.mark.parametrize(
    ("plain", "registered"), [(list, nn.ModuleList), (lambda ms: {"a": ms[0]}, nn.ModuleDict)]
)
def test_unregistered_module(plain, registered):
    model = nn.Module()
    model.layers = plain([nn.Linear(2, 2)])
    assert found(measured(lambda config: model)) == [("unregistered-module", "model.layers")]
    model.layers = registered(model.layers)
    model.shortcut, model.activations = [*model.layers.children()], [nn.ReLU()]
    assert found(measured(lambda config: model)) == []


@pytest.mark.cuda
def test_cuda_tensor():
    held = types.SimpleNamespace(net=nn.Linear(2, 2).cuda(), scale=torch.ones(1).cuda())
    train = lambda config: held  # noqa: E731
    assert sorted(found(measured(train), "cuda-tensor")) == ["held.net", "held.scale"]
    held.net, held.scale = held.net.cpu(), held.scale.cpu()
    assert found(measured(train)) == []


@pytest.mark.cuda
def test_the_device_ids_of_data_parallel():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    net = nn.DataParallel(nn.Linear(2, 2), device_ids=[1])
    train = lambda config: net  # noqa: E731
    assert found(measured(train), "cuda-device-index") == ["net.device_ids"]
    assert "Keep net.module" in str(cp.measure(train))
    net = net.module
    assert found(measured(train), "cuda-device-index") == []


@pytest.mark.parametrize("device", ["cuda:1", torch.device("cuda:1")])
def test_cuda_device_index(device):
    train = lambda config: device  # noqa: E731
    assert found(measured(train)) == [("cuda-device-index", "device")]
    for device in ("cuda", "cuda:0", torch.device("cuda")):  # noqa: B007
        assert found(measured(train)) == []


@pytest.mark.parametrize(
    ("space", "path"),
    [
        ({"data": numbers(2)}, "param_space['data']"),
        ({"fit": {"set": [numbers(2), numbers(2)], "n": 1}}, "param_space['fit']['set']"),
        ({"x": tune.grid_search([0, numbers(2)])}, "param_space['x']['grid_search'][1]"),
        ({"x": tune.choice([numbers(2), 0])}, "param_space['x'].categories[0]"),
    ],
)
def test_param_space(space, path):
    report = measured(print, space)
    assert found(report) == [("param-space", path)]
    assert report.findings[0].saves_bytes == pytest.approx(report.param_space.bytes, rel=0.01)
    assert culprits(report)[0].startswith("param_space[")
    assert report.total_bytes < 100


def test_data_behind_sample_from_is_harmless():
    data, lock = numbers(2), threading.Lock()
    space = {"x": tune.sample_from(lambda spec: (data, lock)), "rate": tune.uniform(0, 1)}
    assert found(measured(print, space)) == []


def test_all_unpicklable_objects_in_one_pass(tmp_path):
    search = Search()
    with open(tmp_path / "log", "w") as search.log:
        search.writers = [{"train": queue.Queue()}]
        search.stream = (n for n in range(3))
        report = cp.measure(search.train)
    assert sorted(found(report)) == [
        ("unpicklable", "self.log"),
        ("unpicklable", "self.stream"),
        ("unpicklable", "self.writers[0]['train']"),
    ]
    assert "Set self.writers[0]['train'] to None" in " ".join(f.fix for f in report.findings)
    assert report["self.history"].bytes > 2 * MIB
    assert_adds_up(report)
    assert next(search.stream) == 0
    search.log = search.stream = search.writers[0]["train"] = None
    assert found(measured(search.train), "unpicklable") == []


def test_an_unpicklable_cell_of_an_object_array():
    cells = np.array([1, threading.Lock()], dtype=object)
    assert found(cp.measure(lambda config: cells)) == [("unpicklable", "cells[1]")]


def test_unloadable(script):
    script("""
        import functools, closure_probe as cp

        @functools.cache
        def table(n): return n

        def train(config): return table(1)

        assert [(f.code, f.path) for f in cp.measure(train).findings] == [("unloadable", "table")]
        table = table.__wrapped__
        assert cp.measure(train).findings == ()
    """)


@pytest.mark.parametrize(
    "name", ["modules", "parameters", "buffers", "named_modules", "named_parameters", "children"]
)
def test_advice_calls_nothing_that_a_model_can_override(name, caplog):
    calls = []
    members = {name: lambda self, *args, **kwargs: calls.append(name)}
    model, stray, rnn = (type("Odd", (base,), members) for base in (nn.Module, nn.Linear, nn.RNN))
    held = model()
    held.rnn, held.layers = nn.RNN(2, 2), [nn.Linear(2, 2)]
    held.rnn.__class__, held.layers[0].__class__ = rnn, stray
    report = measured(lambda config: held)
    assert found(report) == [("unregistered-module", "held.layers")]
    assert (report["held"].summary, calls, caplog.text) == ("12 parameters", [], "")


def test_a_finding_that_raises_is_logged_and_the_rest_stand(caplog):
    class Rude(torch.Tensor):
        is_cuda = property(lambda self: 1 / 0)

    held = torch.ones(2).as_subclass(Rude), torch.zeros(MIB)[:10]
    assert found(measured(held)) == [("oversized-view", "obj[1]")]
    assert "skipped its advice on cuda tensors, which raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    "describe",
    [
        lambda obj: 1 / 0,
        lambda obj: "thing",
        lambda obj: cp.Description("thing", 5),
        lambda obj: cp.Description("thing", members={0: obj.data}),
        lambda obj: cp.Description("thing", members=[obj.data]),
    ],
)
def test_a_describer_that_fails_is_logged_once_and_the_report_stands(describe, caplog):
    thing = type("Thing", (), {})
    cp.register_describer(thing, describe)
    held = [thing(), thing()]
    held[0].data = numbers(1)
    assert culprits(measured(held)) == ["obj[0].data"]
    assert caplog.text.count("left out the description of Thing") == 1
