"""NumPy, pandas, SciPy, torch and the standard library."""

import concurrent.futures
import copy
import functools
import sqlite3
import sys
import threading
import types
from types import SimpleNamespace

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import nn
from torch.backends import cudnn
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

from . import case, noise


def learner(**attributes):
    class Learner:
        def train(self, config):
            return self.net

    model = Learner()
    vars(model).update(net=nn.Linear(300, 300), **attributes)
    return model


@case("splits['test']")
def named_arrays(folder):
    splits = {"train": noise(10**5), "test": noise(2 * 10**5)}
    yield lambda config: splits


@case("pair")
def features_with_labels(folder):
    pair = noise(1000, 100), noise(1000, 20)
    yield lambda config: pair


@case("state")
def state_dict(folder):
    state = dict(nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200)).state_dict())
    yield lambda config: state


@case("frame['评论']")
def reviews(folder):
    frame = pd.DataFrame({"编号": range(1000), "评论": [f"{n:500}" for n in range(1000)]})
    yield lambda config: frame


@case("counts")
def sparse_counts(folder):
    counts = scipy.sparse.random(2000, 2000, 0.02, format="csr", random_state=0)
    yield lambda config: counts


@case("loader.dataset.raw")
def own_dataset(folder):
    class Texts(Dataset):
        def __init__(self):
            self.raw, self.ids = "x" * 2_000_000, np.ones(10_000)

    loader = DataLoader(Texts())
    yield lambda config: loader


@case("loaders[0].dataset.dataset")
def split_loaders(folder):
    parts = random_split(TensorDataset(torch.rand(1000, 200)), [0.8, 0.2])
    loaders = [DataLoader(part) for part in parts]
    yield lambda config: loaders


@case("model.checkpoint['ema']")
def checkpoint_in_a_module(folder):
    model = nn.Linear(100, 100)
    model.checkpoint = {"ema": nn.Linear(400, 400), "epoch": 3}
    yield lambda config: model


@case("load:cache")
def memoising_decorator(folder):
    def memoised(function):
        cache = {n: noise(100) for n in range(600)}

        @functools.wraps(function)
        def wrapper(key):
            return cache.get(key) or function(key)

        return wrapper

    @memoised
    def load(key): ...

    yield lambda config: load(1)


@case("table")
def derived_state(folder):
    class Table:
        def __getstate__(self):
            return {"packed": bytes(10**6)}

    table = Table()
    yield lambda config: table


@case("windows", ("expanded-view", "windows", "make the view inside"))
def sliding_windows(folder):
    series = noise(5000)
    windows = np.lib.stride_tricks.sliding_window_view(series, 64)
    yield lambda config: windows
    yield lambda config: np.lib.stride_tricks.sliding_window_view(series, 64)


@case("data", ("duplicate-storage", "training", "Set training to None"))
def slice_beside_its_base(folder):
    data = noise(2000, 100)
    training = data[:1500]
    yield lambda config: (data, training)
    yield lambda config: (data, data[:1500])


@case("cells", ("object-array", "cells", "cells.astype(float)"))
def object_array(folder):
    cells = np.array(list(noise(50_000)), dtype=object)
    yield lambda config: cells
    cells = cells.astype(float)
    yield lambda config: cells


@case("values", ("object-array", "values", "Keep the other values of values apart"))
def values_of_a_mixed_frame(folder):
    values = pd.DataFrame(noise(5000, 9)).assign(city="Oslo").to_numpy()
    yield lambda config: values
    city, values = values[:, -1], values[:, :-1].astype(float)
    yield lambda config: (city, values)


@case("held.best", ("equal-copies", "held.best", "Set held.best to None"))
def deep_copied_model(folder):
    held = SimpleNamespace(net=nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)))
    held.best = copy.deepcopy(held.net)
    held.best.note = "from the first epoch" * 50
    yield lambda config: held
    held.best = None
    yield lambda config: copy.deepcopy(held.net) and held


@case(None, ("equal-copies", "held.backup", "Set held.backup to None"))
def copied_frame_whose_blocks_are_equal_in_size(folder):
    frame = pd.DataFrame({"price": noise(50_000, 1)[:, 0].astype(float), "id": np.arange(50_000)})
    held = SimpleNamespace(frame=frame, backup=frame.copy())
    yield lambda config: held
    held.backup = None
    yield lambda config: held


@case("held.moments")
def trained_on_since_its_copy(folder):
    held = SimpleNamespace(net=nn.Linear(300, 300), moments=[torch.zeros(50_000) for _ in "ab"])
    held.best = copy.deepcopy(held.net)
    held.net.weight.data += 0.01
    yield lambda config: held


@case("self.history", ("unread", "self.history", "set self.history to None"))
def unread_history(folder):
    model = learner(history=noise(10**5))
    yield model.train
    model.history = None
    yield model.train


@case("self.optimizer", ("unread", "self.optimizer", "self.optimizer and self.schedule to None"))
def optimizer_with_its_schedule(folder):
    model = learner()
    model.optimizer = torch.optim.Adam(model.net.parameters())
    model.schedule = torch.optim.lr_scheduler.StepLR(model.optimizer, 1)
    model.net(torch.rand(300)).square().sum().backward()
    model.optimizer.step()
    yield model.train
    model.optimizer = model.schedule = None
    yield model.train


@case("self.data", ("unread", "self.data", "self.data and self.alias to None"))
def two_unread_names(folder):
    model = learner(data=noise(10**5))
    model.alias = model.data
    yield model.train
    model.data = model.alias = None
    yield model.train


@case("batch", ("oversized-view", "batch", "batch.clone()"))
def first_batch(folder):
    batch = torch.rand(1000, 200)[:8]
    yield lambda config: batch
    batch = batch.clone()
    yield lambda config: batch


@case("net.layers[0]", ("unregistered-module", "net.layers", "Make net.layers an nn.ModuleList"))
def layers_in_a_list(folder):
    net = nn.Module()
    net.layers = [nn.Linear(200, 200)]
    yield lambda config: net
    net.layers = nn.ModuleList(net.layers)
    yield lambda config: net


@case("nets[0]")
def layers_that_are_registered_elsewhere(folder):
    body, head = nn.Sequential(nn.Linear(200, 200)), nn.Linear(2, 2)
    head.frozen, nets = [body[0]], [body, head]
    yield lambda config: nets


@case("self.net", ("unpicklable", "self.writer", "Set self.writer to None"))
def summary_writer(folder):
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(folder)) as writer:
        model = learner(writer=writer)
        yield model.train
    model.writer = None
    yield model.train


@case("self.net", ("unpicklable", "self.log", "Keep the file's name at self.log"))
def open_log(folder):
    with open(folder / "log", "w") as log:
        model = learner(log=log)
        yield model.train
    model.log = log.name
    yield model.train


@case(
    "self.net",
    ("unpicklable", "self.pool", "Set self.pool to None"),
    ("unpicklable", "self.db", "Keep the file's name at self.db"),
    ("unpicklable", "self.done", "Set self.done to None"),
)
def services(folder):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        model = learner(pool=pool, db=sqlite3.connect(":memory:"), done=threading.Event())
        yield model.train
    model.pool = model.db = model.done = None
    yield model.train


@case(None, ("unpicklable", "loader", "persistent_workers=False"))
def live_loader(folder):
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True)
    list(loader)
    yield lambda config: loader
    loader = DataLoader(range(4), num_workers=1, persistent_workers=False)
    list(loader)
    yield lambda config: loader


@case(None, ("unpicklable", "torch.backends.cudnn", "`import torch` at the top of objective"))
def cudnn_flag(folder):
    def objective(config):
        torch.backends.cudnn.deterministic = True

    yield objective

    def objective(config):
        import torch

        torch.backends.cudnn.deterministic = True

    yield objective


@case(None, ("unpicklable", "cudnn", "`from torch.backends import cudnn`"))
def imported_cudnn(folder):
    yield lambda config: cudnn.benchmark

    def train(config):
        from torch.backends import cudnn

        return cudnn.benchmark

    yield train


@case(None, ("unpicklable", "penalty", "call torch.compile on it inside"))
def compiled_penalty(folder):
    def original(x):
        return x.square()

    penalty = torch.compile(original, backend="eager")
    yield lambda config: penalty
    yield lambda config: torch.compile(original, backend="eager")


@case(None, ("unpicklable", "net", "call torch.jit.script on it inside"))
def scripted_model(folder):
    original = nn.Linear(2, 2)
    net = torch.jit.script(original)
    yield lambda config: net
    yield lambda config: torch.jit.script(original)


@case(
    None,
    ("module-global", "experiment.TABLE", "Make TABLE a parameter"),
    ("module-global", "experiment.RATE", "Make RATE a parameter"),
)
def globals_of_a_module(folder):
    source = (
        "TABLE, EPOCHS = [0.5] * 200_000, 3\nRATE = 0.1\nDECAY = 0.5\n"
        "def rate(): return RATE * DECAY\n"
        "def train(config): return sum(TABLE) * rate() * EPOCHS\n"
        "def mended(config, table, rate): return table.sum() * rate * DECAY\n"
    )
    (folder / "experiment.py").write_text(source)
    module = sys.modules["experiment"] = types.ModuleType("experiment")
    module.__file__ = str(folder / "experiment.py")
    exec(source, vars(module))
    module.RATE = 0.2
    yield module.train
    yield functools.partial(module.mended, table=None, rate=module.RATE)
