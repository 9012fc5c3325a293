"""A trace finds the variable that holds a tensor, in whatever container it is kept."""

import collections
import types

import pytest
import torch

import closure_probe as cp


class Slots:
    __slots__ = ("kept",)

    def __init__(self):
        self.kept = []


def filler():
    return (torch.zeros(1) for _ in range(500))


KEEPERS = {
    "list": (lambda: list(filler()), list.append, "history"),
    "deque": (lambda: collections.deque(filler()), collections.deque.append, "history"),
    "deque, left": (lambda: collections.deque(filler()), collections.deque.appendleft, "history"),
    "dict": (lambda: dict(enumerate(filler())), lambda d, t: d.update({len(d): t}), "history"),
    "set": (set, set.add, "history"),
    "slots": (Slots, lambda each, t: each.kept.append(t), "history.kept"),
    "namespace": (
        lambda: types.SimpleNamespace(by=collections.defaultdict(list)),
        lambda each, t: each.by["loss"].append(t),
        "history.by['loss']",
    ),
}


@pytest.mark.parametrize("kind", KEEPERS)
def test_a_leak_is_found_in_any_container(kind):
    make, keep, path = KEEPERS[kind]
    history = make()
    with cp.trace_memory() as trace:
        for _ in range(10):
            keep(history, torch.ones(256, 256))
    assert trace.tensors[0].held_by == path
