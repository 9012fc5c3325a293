"""Large captures are opened only in part. What matters in the rest must still be found."""

import collections
import dataclasses
import datetime
import functools
import gc
import random
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import MIB, cloudpickle, found, measured, numbers
from hypothesis import given, settings
from hypothesis import strategies as st

import closure_probe as cp
from closure_probe.capture.sizing.totals import weigh


@dataclasses.dataclass
class Branch:
    left: object = None
    right: object = None


def branches(depth):
    return Branch(branches(depth - 1), branches(depth - 1)) if depth else Branch([], "leaf")


def records(count):
    return [{"id": n, "tags": [{"k": [f"{n} {j}"]} for j in range(10)]} for n in range(count)]


def nested(count):
    return {
        a: {b: {c: [f"{a} {b} {c}"] for c in range(20)} for b in range(30)} for a in range(count)
    }


SHAPES = {  # each with the path to a list deep inside it
    "records": (lambda: records(2000), "obj[1234]['tags'][7]['k']"),
    "nested": (lambda: nested(30), "obj[27][28][19]"),
    "tree": (lambda: [branches(13)], "obj[0]" + ".right.left" * 6 + ".right.left"),
    "word lists": (lambda: [[f"w{n + j}" for j in range(100)] for n in range(400)], "obj[399]"),
    "default dict": (
        lambda: collections.defaultdict(list, {f"k{n}": [n] for n in range(20_000)}),
        "obj['k15001']",
    ),
    "deque": (lambda: collections.deque([n] for n in range(20_000)), "obj[15001]"),
    "cells": (lambda: [pd.Series([[n] for n in range(20_000)])], "obj[0].iloc[15001]"),
}
shapes = pytest.mark.parametrize(("make", "path"), SHAPES.values(), ids=SHAPES)


def hidden(make, path, needle):
    """A shape with `needle` deep inside it, and the needle's path."""
    obj = make()
    place = eval(path)
    place.append(needle)
    return obj, f"{path}[{len(place) - 1}]"


@shapes
def test_the_work_in_python_does_not_grow_with_the_data(make, path):
    obj = make()
    measured(obj)
    assert len(weigh(obj).objects) < 3000


@pytest.mark.parametrize(("rows", "length"), [(1000, 100), (100, 500)])
def test_nor_does_it_for_data_that_a_function_holds(rows, length):
    sentences = [[f"word{row}.{n}" for n in range(length)] for row in range(rows)]
    assert len(weigh(lambda: sentences).objects) < 3000


@shapes
@pytest.mark.parametrize(
    "needle",
    [lambda: bytes(MIB), lambda: numbers(1)[::2], lambda: [str(n) for n in range(100_000)]],
    ids=["bytes", "array", "many small"],
)
def test_something_heavy_is_named_wherever_it_hides(make, path, needle):
    obj, at = hidden(make, path, needle())
    assert measured(obj)[at].bytes > MIB / 2


@shapes
def test_every_unpicklable_is_found_wherever_it_hides(make, path):
    obj, at = hidden(make, path, [threading.Lock(), {"next": (n for n in ())}])
    assert sorted(found(cp.measure(obj), "unpicklable")) == [f"{at}[0]", f"{at}[1]['next']"]


@shapes
def test_a_light_thing_with_a_finding_is_found_wherever_it_hides(make, path):
    obj, at = hidden(make, path, torch.device("cuda:1"))
    assert found(measured(obj)) == [("cuda-device-index", at)]


def test_a_name_that_workers_lack_is_found_in_a_long_list(monkeypatch):
    module = types.ModuleType("made_at_run_time")
    exec("class Odd: ...", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    obj, at = hidden(*SHAPES["records"], module.Odd)
    assert found(measured(obj)) == [("unloadable", at)]


def test_a_small_capture_has_a_node_for_everything():
    report = measured(records(60))
    assert "obj[59]['tags'][9]['k'][0]" in report
    assert "folded" not in {node.kind for node in report.root.walk()}


def test_a_model_beside_much_data_keeps_its_whole_tree():
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(200)))
    report = measured({"data": records(2000), "deep": [[{"model": model}]]})
    assert report["obj['deep'][0][0]['model'][199].bias"].kind == "tensor"


def test_a_heavy_object_that_a_long_list_also_holds_is_shared():
    table, rows = numbers(2), [[n] for n in range(20_000)]
    rows[15_001].append(table)
    for held in ({"table": table, "rows": rows}, {"rows": rows, "table": table}):
        assert measured(held)["obj['table']"].retained_bytes == 0


def by_label(rows):
    return {label: rows[label::40] for label in range(40)}


@pytest.mark.parametrize(
    "other",
    [
        lambda rows: [(row, 1) for row in rows],
        lambda rows: rows[: len(rows) // 3],
        lambda rows: random.Random(0).sample(rows, len(rows) // 2),
        lambda rows: {row["text"]: n for n, row in enumerate(rows)},
        lambda rows: [dict(row) for row in records(500)],
        by_label,
    ],
    ids=["pairs", "a third", "random half", "index of texts", "unrelated", "by label"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_what_dropping_a_long_container_saves_is_estimated_well(other, order):
    rows = [{"text": f"a longer text, for row number {n}"} for n in range(10_000)]
    held = dict([("rows", rows), ("other", other(rows))][::order])
    report = measured(held)
    for name in held:
        saved = report.total_bytes - len(cloudpickle.dumps({**held, name: None}))
        retained = report[f"obj['{name}']"].retained_bytes
        assert retained == pytest.approx(saved, abs=0.15 * report.total_bytes)


ITEMS = [
    lambda n: n / 2,
    lambda n: f"text {n}",
    lambda n: (n, str(n)),
    lambda n: {"n": n, "day": datetime.date.fromordinal(n + 1)},
    lambda n: Branch(n, [str(n)]),
    lambda n: np.float32(n),
    lambda n: np.arange(4)[::2],
    lambda n: functools.partial(max, n),
]
HOLDERS = [list, tuple, collections.deque, lambda items: dict(enumerate(items))]


@given(st.lists(st.tuples(*map(st.sampled_from, (HOLDERS, ITEMS, [300, 700, 3000]))), max_size=3))
@settings(max_examples=40)
@pytest.mark.slow
def test_each_of_several_long_containers_is_charged_its_own_bytes(plans):
    held = [holder(map(item, range(count))) for holder, item, count in plans]
    report = measured(held)
    for n in range(len(held)):
        added = len(cloudpickle.dumps(held[: n + 1])) - len(cloudpickle.dumps(held[:n]))
        assert report[f"obj[{n}]"].bytes == pytest.approx(added, rel=0.3, abs=1500)


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (dict.fromkeys, "held"),
        (set, "held"),
        (collections.OrderedDict.fromkeys, "held"),
        (lambda keys: [[dict.fromkeys(keys)]] * 600, "held[0][0]"),
        (lambda keys: types.SimpleNamespace(**dict.fromkeys(keys[:5000]), all=keys), "vars(held)"),
    ],
)
def test_another_thread_may_keep_adding(make, path):
    held, done = make([f"key {n}" for n in range(100_000)]), threading.Event()
    grown = eval(path)

    def add():
        while not done.wait(0.0005):
            grown.update({str(len(grown)): None})

    thread = threading.Thread(target=add)
    thread.start()
    try:
        reports = [cp.measure(lambda config: held) for _ in range(5)]
    finally:
        done.set()
        thread.join()
    assert [(found(r), r.total_bytes > 10**6) for r in reports] == [([], True)] * 5


def test_a_wide_frame_lists_its_heaviest_columns():
    frame = pd.DataFrame(np.zeros((100, 5000), "u1"))
    frame["comment"] = [f"{n:010000d}" for n in range(100)]
    assert measured(frame)["self['comment']"].bytes > 900_000


@pytest.mark.parametrize("was_on", [True, False])
def test_the_collector_is_left_as_it_was(was_on):
    gc.enable() if was_on else gc.disable()
    try:
        cp.measure([1])
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


def test_a_process_that_is_forked_meanwhile_has_its_collector(script):
    script("""
        import gc, os, closure_probe as cp

        class Forks:
            def __reduce__(self):
                if not os.fork():
                    os._exit(gc.isenabled())
                statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
                return list, ()

        statuses = []
        cp.measure(Forks())
        assert set(statuses) == {1}
    """)
