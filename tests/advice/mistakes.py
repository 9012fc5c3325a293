"""For each finding, a function that has the mistake, and the same function with its fix applied."""

import copy
import threading
from typing import NamedTuple

import numpy as np
import torch


class Mistake(NamedTuple):
    code: str
    words: str
    """Those of the fix that `mended` follows. `{there}` is the route's place for making things."""
    original: object
    mended: object


def noise(size, seed):
    return np.random.default_rng(seed).random(size)


def lock():
    guard = threading.Lock()
    words = "guard {there}, in place of"
    return Mistake("unpicklable", words, lambda: guard.locked(), lambda: threading.Lock().locked())


def generator():
    numbers, listed = (n for n in range(4)), list(range(4))
    return Mistake("unpicklable", "Keep a list at", lambda: sum(numbers), lambda: sum(listed))


def exception():
    class Late(Exception):
        def __init__(self, days, hours):
            super().__init__(days)

    class Mended(Exception):
        def __init__(self, days, hours):
            super().__init__(days, hours)

    late, mended = Late(1, 2), Mended(1, 2)
    words = "pass all of its arguments on"
    return Mistake("unloadable", words, lambda: late.args[0], lambda: mended.args[0])


def learner():
    class Learner:
        def __init__(self, history):
            self.rate, self.history = 0.5, history

        def step(self):
            return self.rate

    return Learner(noise(200_000, 0))


def unread():
    first, second = learner(), learner()
    second.history = None
    return Mistake("unread", "history to None", lambda: first.step(), lambda: second.step())


def whole_object():
    net = torch.nn.Linear(500, 500)
    in_features = net.in_features
    words = "`in_features = net.in_features`"
    return Mistake("whole-object", words, lambda: net.in_features, lambda: in_features)


def oversized_view():
    row = torch.from_numpy(noise((500, 500), 1))[0]
    clone = row.clone()
    words = "row.clone()"
    return Mistake("oversized-view", words, lambda: row.sum().item(), lambda: clone.sum().item())


def duplicate_storage():
    table = noise(200_000, 2)
    half = table[:100_000]
    return Mistake(
        "duplicate-storage",
        "derive it {there}",
        lambda: table.sum() + half.sum(),
        lambda: table.sum() + table[:100_000].sum(),
    )


def expanded_view():
    row = noise(500, 3)
    grid = np.broadcast_to(row, (500, 500))
    return Mistake(
        "expanded-view",
        "make the view {there}",
        lambda: grid.max(),
        lambda: np.broadcast_to(row, (500, 500)).max(),
    )


def equal_copies():
    weights = noise(200_000, 4)
    yesterday = weights.copy()
    return Mistake(
        "equal-copies",
        "weights {there}",
        lambda: weights.sum() + yesterday.sum(),
        lambda: weights.sum() + copy.deepcopy(weights).sum(),
    )


def object_array():
    prices = np.arange(100_000.0).astype(object)
    floats = prices.astype(float)
    return Mistake(
        "object-array", "prices.astype(float)", lambda: prices.sum(), lambda: floats.sum()
    )


def device_index():
    device, mended = "cuda:1", "cuda"
    return Mistake("cuda-device-index", "to 'cuda'", lambda: device[:4], lambda: mended[:4])


def unregistered_module():
    def heads(container):
        model = torch.nn.Module()
        model.heads = container([torch.nn.Linear(1, 1)])
        return lambda: len(model.heads)

    return Mistake("unregistered-module", "nn.ModuleList", heads(list), heads(torch.nn.ModuleList))


MAKERS = (
    *(lock, generator, exception, unread, whole_object, oversized_view, duplicate_storage),
    *(expanded_view, equal_copies, object_array, device_index, unregistered_module),
)
