"""Advice to drop something never loses data, however small or well hidden the difference."""

import copy
import types

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from helpers import found, measured, numbers
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import closure_probe as cp


def network():
    return nn.Sequential(nn.Linear(600, 600), nn.ReLU(), nn.BatchNorm1d(600), nn.Linear(600, 4))


def copies_in(**attributes):
    held = types.SimpleNamespace(**attributes)
    findings = measured(lambda config: held).findings
    return {each.path: each.fix for each in findings if each.code == "equal-copies"}


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.__setitem__(3, nn.Linear(600, 5)),
        lambda net: net.__setitem__(1, nn.Tanh()),
        lambda net: net[3].bias.data.add_(1),
        lambda net: net[2].num_batches_tracked.add_(1),
    ],
)
def test_of_a_model_that_differs_only_the_equal_layer_is_a_copy(change):
    change(old := copy.deepcopy(net := network()))
    assert list(copies_in(net=net, old=old)) == ["held.old[0]"]


@pytest.mark.parametrize("seed", range(5))
def test_one_changed_element_is_seen(seed):
    backup = (data := numbers(2)).copy()
    assert list(copies_in(data=data, backup=backup)) == ["held.backup"]
    backup[np.random.default_rng(seed).integers(len(data))] += 1
    assert copies_in(data=data, backup=backup) == {}


def test_the_settings_in_which_a_frozen_copy_differs_are_named():
    net = network()
    assert "differs" not in copies_in(net=net, old=copy.deepcopy(net))["held.old"]
    frozen = copy.deepcopy(net).eval().requires_grad_(False)
    assert "the copy: requires_grad, training." in copies_in(net=net, old=frozen)["held.old"]


def test_a_checkpoint_keeps_what_it_has_besides_the_copy():
    net = network()
    best = {"state": copy.deepcopy(net.state_dict()), "epoch": 7}
    [(path, fix)] = copies_in(net=net, best=best).items()
    assert path == "held.best['state']"
    assert "make it from held.net inside" in fix


def test_a_frame_with_other_labels_is_no_copy():
    frame = pd.DataFrame(np.random.default_rng(0).random((1000, 200))).assign(label=[None] * 1000)
    edited = frame.copy()
    assert list(copies_in(frame=frame, edited=edited)) == ["held.edited"]
    edited.loc[617, "label"] = "outlier"
    assert copies_in(frame=frame, edited=edited) == {}


class Labelled(Dataset):
    def __init__(self, images):
        self.images, self.labels = images, list(range(100))


@pytest.fixture(params=["before ray.init()", "put"])
def passed_again(request, monkeypatch):
    """The paths with `already-passed`, where `held` is captured and `stored` is in the store."""
    if request.param == "put":
        request.getfixturevalue("cluster")
    else:
        monkeypatch.setattr(ray, "is_initialized", lambda: False)

    def paths(held, stored):
        train = tune.with_parameters(lambda config, data: held, data=stored)
        return found(cp.measure(train), "already-passed")

    return paths


def test_only_what_is_wholly_stored_is_to_be_dropped(passed_again):
    images, labels = torch.rand(100, 4000), torch.arange(100)
    assert passed_again({"x": images, "epoch": 3}, images) == ["held['x']"]
    assert passed_again((images, labels), images) == ["held[0]"]
    assert passed_again((images, labels), [labels, images]) == ["held"]
    assert passed_again(Labelled(images), images) == ["held.images"]
    dataset = TensorDataset(images, labels)
    assert passed_again(dataset, images) == ["held.tensors[0]"]
    assert passed_again(DataLoader(dataset), dataset) == ["held"]


def test_a_long_list_with_one_item_that_is_not_stored_stays(passed_again):
    rows = [np.full(300, n) for n in range(3000)]
    assert passed_again(rows, rows) == ["held"]
    assert passed_again([*rows[:1777], np.full(300, -1), *rows[1778:]], rows) == []


def test_one_text_among_many_numbers_is_seen():
    cells = np.array([n / 7 for n in range(100_000)], dtype=object)
    cells[54_321] = "n/a"
    [finding] = measured(lambda config: cells).findings
    assert "Keep the other values of cells apart" in finding.fix


@pytest.mark.parametrize("extra", [3, torch.ones(2)])
def test_a_container_with_more_than_shared_storage_is_not_to_be_dropped(extra):
    net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    best = {**net.state_dict(), "extra": extra}
    [finding] = measured(lambda config: (net, best)).findings
    assert finding.fix.startswith("Take each such tensor out of best before")
