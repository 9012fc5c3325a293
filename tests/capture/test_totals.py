"""What holds for any object graph."""

import collections
import pickle
import re
import types

import networkx
import numpy as np
import pytest
import torch
from helpers import cloudpickle, measured
from hypothesis import given, settings
from hypothesis import strategies as st

import closure_probe as cp
from closure_probe.capture.sizing.retained import immediate_dominators
from closure_probe.capture.sizing.totals import weigh

SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=300))


class Slotted:
    __slots__ = ("k0", "k1", "k2", "k3", "k4", "k5")


def closure_over(value):
    return lambda: value


@st.composite
def leaves(draw, made):
    size = draw(st.sampled_from([0, 1, 7, 300, 20_000]))
    tensors = [obj for obj in made if type(obj) is torch.Tensor]
    makers = [
        lambda: bytes(bytearray(size + 2)),
        lambda: bytearray(size),
        lambda: np.arange(size),
        lambda: np.arange(size * 2.0)[::2],
        lambda: np.zeros((size, 2), "f4").T,
        lambda: torch.arange(size),
        lambda: torch.nn.Parameter(torch.zeros(size, dtype=torch.bfloat16)),
        lambda: draw(st.sampled_from(tensors))[::2] if tensors else torch.ones(size),
        lambda: [f"word {n}" for n in range(size // 10)],
        lambda: {n: (n, str(n + 10)) for n in range(size // 10)},
    ]
    return draw(st.sampled_from(makers))()


@st.composite
def graphs(draw, closures=True):
    """Mutable holders, linked at random to leaves and to each other, so with sharing and cycles."""
    kinds = st.sampled_from([dict, list, types.SimpleNamespace, Slotted, collections.OrderedDict])
    holders = [{}, *(kind() for kind in draw(st.lists(kinds, max_size=6)))]
    made = list(holders)
    for _ in range(draw(st.integers(1, 5))):
        made.append(draw(leaves(made)))
    if closures:
        wrap = st.sampled_from([closure_over, lambda value: (value, 1)])
        made += [draw(wrap)(draw(st.sampled_from(made))) for _ in range(draw(st.integers(0, 3)))]
    for holder in holders:
        values = draw(st.lists(st.sampled_from(made), min_size=1, max_size=5))
        for position, value in enumerate([*values, draw(SCALARS)]):
            if type(holder) is list:
                holder.append(value)
            elif isinstance(holder, dict):
                holder[f"k{position}"] = value
            else:
                setattr(holder, f"k{position}", value)
    return holders[0]


@given(graphs())
@settings(max_examples=300)
def test_total_is_exact_and_the_tree_adds_up(device, graph):
    measured(graph)


@given(graphs(closures=False))
def test_each_path_leads_to_its_object_and_no_object_comes_twice(graph):
    seen = set()
    for node in measured(graph).root.walk():
        if node.kind != "folded":
            obj = eval(node.path, {"obj": graph})
            assert type(obj).__name__ == node.type_name
            assert all(eval(path, {"obj": graph}) is obj for path in node.also_at)
            assert id(obj) not in seen
            seen.add(id(obj))


@given(graphs(closures=False), st.data())
@settings(max_examples=200)
def test_retained_bytes_is_what_cutting_the_reference_saves(graph, data):
    report = measured(graph)
    near = [node for top in report.root.children for node in (top, *top.children[:3])]
    if not (near := [node for node in near if node.kind != "folded"]):
        return
    node = data.draw(st.sampled_from(near))
    exec(f"{node.path} = None", {"obj": graph})
    saved = report.total_bytes - len(cloudpickle.dumps(graph))
    # Frames, and references that become shorter as memo slots come free.
    assert abs(saved - node.retained_bytes) <= 64 + report.total_bytes // 100


@given(st.lists(st.lists(st.integers(0, 99), min_size=1, max_size=3), min_size=2, max_size=25))
@settings(max_examples=1000)
def test_dominators_agree_with_networkx(links):
    lists = [[] for _ in links]
    for holder, targets in zip(lists, links, strict=True):
        holder.extend(lists[target % len(lists)] for target in targets)
    graph = weigh(lists[0])
    peer = networkx.DiGraph((h, v) for v in range(len(graph.sizes)) for h in graph.holders(v))
    expected = {0: 0, **networkx.immediate_dominators(peer, 0)}
    assert dict(enumerate(immediate_dominators(graph))) == expected


@given(graphs(closures=False))
@settings(max_examples=100)
def test_the_standard_picklers_total(graph):
    """A `bytearray` is written as a call before protocol 5, which takes a few bytes more."""
    assert cp.measure(graph, pickler="pickle").total_bytes == pytest.approx(
        len(pickle.dumps(graph)), abs=200 * ("bytearray" in repr(pickle.dumps(graph)))
    )


def test_the_standard_pickler_names_what_it_refuses_and_not_ray():
    class Local:
        pass

    report = cp.measure([Local(), lambda: 0, np.ones(2_000_000)], pickler="pickle")
    assert sorted(report.paths_with("unpicklable")) == ["obj[0]", "obj[1]"]
    assert "Define Local at the top level" in report.findings[0].fix
    assert not re.search(r"(?i)\bray\b|tune|repair|trainable", str(report))


def test_without_ray_in_use_the_advice_is_neutral(script):
    source = """
        import threading, numpy, closure_probe as cp
        data = numpy.ones(2_000_000)
        print(cp.measure(lambda: data), cp.measure([threading.Lock()]))
    """
    printed = script(source).stdout
    assert "To make it smaller" in printed
    assert not re.search(r"(?i)\bray\b|tune|repair|guard|trainable", printed)
