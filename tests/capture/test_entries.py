"""Totals, paths, sharing and culprits."""

import collections
import dataclasses
import functools
import gc
import pickle
import threading
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from helpers import MIB, cloudpickle, culprits, found, measured, numbers
from ray import tune
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, random_split

import closure_probe as cp


def in_a_script(source, name="train"):
    """Functions whose globals travel with them, as those of `__main__` do."""
    namespace = {"__name__": "__main__", "numbers": numbers, "functools": functools}
    exec(source, namespace)
    return namespace[name]


class Learner:
    def __init__(self):
        self._network = nn.Sequential(collections.OrderedDict(
            (f"layer{n}", nn.Linear(200, 200)) for n in range(20)
        ))  # fmt: skip
        self.fisher = {name: p.detach() ** 2 for name, p in self._network.named_parameters()}
        self.rate = 0.1

    def train(self, config):
        return self._network, self.fisher

    __call__ = train


WRAPPERS = {
    "method": lambda learner: learner.train,
    "callable": lambda learner: learner,
    "partial": lambda learner: functools.partial(learner.train),
    "unbound partial": lambda learner: functools.partial(Learner.train, learner),
    "with_parameters": lambda learner: tune.with_parameters(learner.train),
    "with_resources": lambda learner: tune.with_resources(learner.train, {"cpu": 1}),
    "probe": lambda learner: cp.probe(learner.train),
    "all": lambda learner: tune.with_resources(cp.probe(tune.with_parameters(learner)), {"cpu": 1}),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_never_show_in_paths(wrap):
    report = measured(wrap(Learner()))
    assert sorted(culprits(report)) == ["self._network", "self.fisher"]
    assert report["self._network.layer4.weight"].kind == "tensor"
    assert report["self.fisher['layer4.weight']"].bytes > 160_000
    assert found(report) == []


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("data = numbers(1)\ndef train(config): return data", "data"),
        ("data = numbers(1)\ntrain = lambda config: [data[n] for n in config]", "data"),
        ("def train(config, data=numbers(1)): pass", "data"),
        ("def train(config, *, data=numbers(1)): pass", "data"),
        ("def f(config, data): pass\ntrain = functools.partial(f, data=numbers(1))", "data"),
        ("def train(config): pass\ntrain.cache = numbers(1)", "train.cache"),
        (
            "sequences, unused = numbers(1), numbers(2)\n"
            "def batches(): return sequences\n"
            "def epoch(): return batches()\n"
            "def train(config): return epoch()",
            "batches:sequences",
        ),
        ("class Table: rows = numbers(1)\ndef train(config): return Table()", "Table.rows"),
        (
            "def remember(function):\n"
            "    history = [numbers(1)]\n"
            "    @functools.wraps(function)\n"
            "    def remembering(config): return history, function(config)\n"
            "    return remembering\n"
            "@remember\n"
            "def train(config): pass",
            "train:history",
        ),
    ],
)
def test_every_way_for_a_function_to_capture(source, path):
    assert culprits(measured(in_a_script(source))) == [path]


def test_a_class_trainable_reads_its_attributes_through_self():
    class Base(tune.Trainable):
        features = numbers(1)

    class Search(Base):
        pass

    assert culprits(measured(tune.with_resources(Search, {"cpu": 1}))) == ["self.features"]


def test_two_loaders_that_share_a_dataset():
    dataset = TensorDataset(torch.zeros(1000, 256))
    train_loader, val_loader = map(DataLoader, random_split(dataset, [900, 100]))
    report = measured(lambda config: (train_loader, val_loader))
    [shared] = report.culprits
    assert shared.path == "train_loader.dataset.dataset"
    assert "val_loader.dataset.dataset" in shared.also_at
    assert report["train_loader.dataset.dataset.tensors[0]"].bytes > 10**6
    assert report["train_loader"].retained_bytes < 10_000
    assert "dropping either one saves nothing" in str(report)


def test_the_path_through_a_concat_dataset():
    loader = DataLoader(ConcatDataset([TensorDataset(torch.zeros(n, 256)) for n in (10, 1000)]))
    report = measured(lambda config: loader)
    assert report["loader.dataset.datasets[1].tensors[0]"].bytes > 10**6
    assert "10 samples + 1,000 samples" in report["loader"].summary


@pytest.mark.parametrize(
    "make",
    [
        lambda n: [{"id": i} for i in range(n)],
        lambda n: {f"token {i}": i for i in range(n)},
        lambda n: set(range(n)),
        lambda n: [Point(i, i) for i in range(n // 10)],
    ],
)
def test_many_small_items_are_one_culprit(make):
    items = make(100_000)
    report = measured(lambda config: items)
    assert culprits(report) == ["items"]
    assert len(list(report.root.walk())) < 1000


def test_what_hides_in_a_long_list_of_instances_is_found():
    items = [Point(n, str(n)) for n in range(5000)]
    items[3000].x, items[4000].y = threading.Lock(), torch.zeros(MIB)
    report = cp.measure(lambda config: items)
    assert (found(report), culprits(report)) == (
        [("unpicklable", "items[3000].x")],
        ["items[4000].y"],
    )


def test_one_heavy_item_is_found_deep_in_a_long_list():
    items = [str(n) for n in range(50_000)]
    items[43_210] = b"x" * 10 * MIB
    assert culprits(measured(lambda config: items)) == ["items[43210]"]


@pytest.mark.parametrize("count", [2000, 100_000])
@pytest.mark.parametrize(
    "names", ["all backwards", "all train", "train all val", "val train all all2"]
)
def test_long_lists_that_share_their_items_count_them_once(names, count):
    rows = [{"text": f"row number {n}"} for n in range(count)]
    lists = {
        "all": rows,
        "all2": rows[:],
        "backwards": rows[::-1],
        "train": rows[::2],
        "val": rows[1::4],
    }
    held = {name: lists[name] for name in names.split()}
    report = measured(held)
    for name in held:
        saved = report.total_bytes - len(cloudpickle.dumps({**held, name: None}))
        retained = report[f"obj['{name}']"].retained_bytes
        assert retained == pytest.approx(saved, abs=5 * count + 500)  # references take 5 bytes each


@dataclasses.dataclass(slots=True)
class Point:
    x: object
    y: object


class DropsCache:
    def __init__(self):
        self.kept, self.cache = numbers(1), numbers(2)

    def __getstate__(self):
        return {"kept": self.kept, "extra": numbers(0.5)}


class Rebuilt:
    def __init__(self, rows):
        self._rows = rows

    def __reduce__(self):
        return Rebuilt, (self._rows,)


@pytest.mark.parametrize(
    ("held", "paths"),
    [
        (Point(numbers(1), 0), ["held.x"]),
        (DropsCache(), ["held"]),
        (Rebuilt(numbers(1)), ["held._rows"]),
    ],
)
def test_objects_that_pickle_their_own_way_get_honest_names(held, paths):
    report = measured(lambda config: held)
    assert culprits(report) == paths
    assert "held.cache" not in report


def stepped_optimizer():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: torch.zeros(2, 3, dtype=torch.bfloat16), "tensor", "bfloat16 [2, 3]"),
        (lambda: torch.zeros(1024)[:2], "tensor", "view of a 4.0 KiB storage"),
        (lambda: torch.eye(3).to_sparse(), "tensor", "sparse_coo"),
        (lambda: torch.zeros(3, device="meta"), "tensor", "on meta"),
        (lambda: stepped_optimizer().param_groups[0]["params"][0], "tensor", "has a gradient"),
        (lambda: nn.BatchNorm1d(4), "module", "8 parameters, 3 buffers"),
        (lambda: nn.LazyLinear(4), "module", "0 parameters"),
        (stepped_optimizer, "optimizer", "1 tensor, 1 with state"),
        (lambda: np.zeros((4, 5), "f4"), "array", "float32 [4, 5]"),
        (lambda: scipy.sparse.eye(5, format="csr"), "sparse", "5 stored values"),
        (lambda: pd.DataFrame({"a": [1, 2]}), "frame", "2 rows, 1 column"),
        (lambda: pa.table({"a": [1, 2]}), "table", "2 rows, 1 column"),
    ],
)
def test_describers(make, kind, words):
    held = make()
    node = measured(lambda config: held)["held"]
    assert node.kind == kind
    assert words in node.summary


@pytest.mark.parametrize("make", [pd.DataFrame, lambda c: pd.DataFrame(c, dtype=object), pa.table])
def test_a_table_is_divided_by_column(make):
    frame = make({"price": range(5000), "comment": [f"{n:0200d}" for n in range(5000)]})
    assert culprits(measured(lambda config: frame)) == ["frame['comment']"]
    assert cp.measure(lambda config: frame)["frame['price']"].bytes > 10_000


def test_an_optimizer_does_not_take_the_models_weights(device):
    model = nn.Linear(512, 512)
    an_optimizer = torch.optim.SGD(model.parameters())
    assert culprits(measured(lambda config: (an_optimizer, model))) == ["model"]


def test_a_registered_describer_names_kind_and_members():
    class Shelf:
        def __init__(self):
            self._slots = {"top": numbers(1)}

    cp.register_describer(
        Shelf, lambda s: cp.Description("shelf", "1 slot", {".get('top')": s._slots["top"]})
    )
    shelf = Shelf()
    report = measured(lambda config: shelf)
    assert (report["shelf"].kind, report["shelf"].summary) == ("shelf", "1 slot")
    assert report["shelf.get('top')"].bytes > MIB


def test_memory_counts_each_storage_once_and_only_on_request(device):
    signal = torch.zeros(MIB)
    views, words = [signal[:10], signal[-10:]], [f"word {n}" for n in range(10_000)]

    def train(config):
        return views, words

    assert cp.measure(train).root.memory_bytes is None
    report = measured(train, memory=True)
    assert report["views"].bytes > 8 * MIB
    assert report["views"].memory_bytes == pytest.approx(4 * MIB, rel=0.01)
    from pympler.asizeof import asizeof

    assert report["words"].memory_bytes == pytest.approx(asizeof(words), rel=0.05)


def test_a_report_holds_no_live_object_and_survives_pickling():
    learner = Learner()
    alive = weakref.ref(learner._network)
    report = cp.measure(learner.train, {"x": learner.fisher}, memory=True)
    gc.disable()
    try:
        del learner
        assert alive() is None
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(report)) == report


def test_an_unknown_path_suggests_a_near_one():
    with pytest.raises(KeyError, match=r"Did you mean self\.fisher"):
        cp.measure(Learner().train)["self.fishr"]


@pytest.mark.slow
def test_parameters_are_not_counted_before_or_after_ray_starts(script, running_ray):
    script("""
        import numpy as np, ray, closure_probe as cp
        from ray import tune

        train = tune.with_parameters(lambda config, data: None, data=np.zeros(10**6))
        before = cp.measure(train)
        assert not ray.is_initialized()
        ray.init()
        after = cp.measure(train)
        assert after.total_bytes == len(ray.cloudpickle.dumps(train)) < 5000
        assert abs(before.total_bytes - after.total_bytes) < 500
        assert before["data"].kind == after["data"].kind == "stored"
        assert "Already in the object store" in str(before)
    """)


def test_importing_loads_neither_ray_nor_torch_and_measuring_needs_neither(script):
    script("""
        import sys, closure_probe as cp, closure_probe.pytest_plugin
        assert not {"ray", "torch", "numpy"} & set(sys.modules)

        sys.modules.update(ray=None, torch=None, numpy=None)
        import cloudpickle
        data = list(range(1000))
        train = cp.probe(lambda config: len(data))
        assert train({}) == 1000
        assert cp.measure(train, memory=True).total_bytes == len(cloudpickle.dumps(train))
        try:
            cp.install()
        except ImportError as error:
            assert "closure-probe[ray]" in str(error)
        else:
            raise AssertionError
    """)
