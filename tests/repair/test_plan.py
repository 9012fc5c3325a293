"""Leaving things behind, and the promise that nothing else changes."""

import collections
import functools
import io
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers import MIB, arrived, cloudpickle, examined, found, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import closure_probe as cp

HISTORY = list(range(1000))


def is_left(obj):
    return repr(obj).startswith("<left behind")


def left(obj, *patterns):
    return arrived(obj, repair=False, leave=patterns)


@pytest.mark.parametrize(
    "value",
    [numbers(1), [0.5] * 10**5, {"a": bytes(MIB)}, "x" * MIB, (numbers(1),), {*range(10**5)}],
    ids=lambda value: type(value).__name__,
)
def test_what_is_left_weighs_nothing_whatever_its_type(value):
    original = SimpleNamespace(loss_history=value, rate=0.1)
    copy, report = left(original, "self.*_history")
    assert (is_left(copy.loss_history), copy.rate) == (True, 0.1)
    assert report.total_bytes < 7000
    assert report.left_behind == ("self.loss_history",)
    assert "Left behind: self.loss_history" in str(report)
    assert "left behind" in report.to_html()
    assert cp.Report.from_dict(report.to_dict()) == report
    assert original.loss_history is value


def test_only_the_named_reference_goes(device):
    net = nn.Linear(2, 2)
    copy, report = left(SimpleNamespace(best=net, net=net, mode="net"), "self.best", "self.mode")
    assert (is_left(copy.best), is_left(copy.mode)) == (True, True)
    assert torch.equal(copy.net.weight, net.weight)
    assert "self.best" not in report


def test_a_shared_dict_is_still_one_after_it_loses_an_item():
    options = {"cache": numbers(1), "rate": 1}
    options["itself"] = options
    copy, _ = left(SimpleNamespace(a=options, b=[options]), "self.a['cache']")
    assert copy.a is copy.b[0] is copy.a["itself"]
    assert (is_left(copy.a["cache"]), is_left(options["cache"])) == (True, False)


def test_items_of_other_containers():
    point, data = collections.namedtuple("Point", "x y"), numbers(0.1)
    original = SimpleNamespace(
        pair=(data, data),
        point=point(data, data),
        ordered=collections.OrderedDict(a=data, b=data),
        recent=collections.deque([data, data], maxlen=2),
    )
    copy, _ = left(original, "*[1]", "*.y", "*['b']")
    for items in (copy.pair, copy.point, copy.ordered.values(), copy.recent):
        assert [*map(is_left, items)] == [False, True]


def test_a_layer_of_a_module():
    net = nn.ModuleDict(
        {"student": nn.Linear(2, 2), "teachers": nn.Sequential(nn.ReLU(), nn.Tanh())}
    )
    copy, _ = left(SimpleNamespace(net=net), "self.net['teachers'][1]")
    assert [*map(is_left, copy.net["teachers"])] == [False, True]
    assert [*map(is_left, net["teachers"])] == [False, False]


def test_every_kind_of_variable():
    cell, kept = [1], [2]

    def helper():
        return HISTORY

    def train(config, default=[3], *, bound):  # noqa: B006
        return cell, HISTORY, helper(), default, bound, kept

    copy, _ = left(functools.partial(train, bound=[4]), "cell", "HISTORY", "default", "bound")
    assert [*map(is_left, copy({}))] == [True] * 5 + [False]
    assert not any(map(is_left, train({}, bound=[])))


def test_a_class_attribute():
    class Trainable:
        table, size = numbers(1), [5]

    _, report = arrived(Trainable, repair=False, leave=["self.nothing"])
    assert report.total_bytes > MIB
    # Loading it here would write into this very class, as cloudpickle does in one process.
    assert examined(Trainable, leave=["self.table"]).report.total_bytes < 9000


def test_the_line_that_a_fix_offers_works():
    class Model:
        def train(self, config):
            return 1

    model = Model()
    model.history = numbers(1)
    unread = cp.measure(model.train).findings
    model.lock = model.guard = threading.Condition()
    for finding in (*unread, *cp.measure(model.train).findings):
        patterns = eval(finding.fix.partition("leave=")[2].partition("]")[0] + "]")
        examination = examined(model.train, leave=patterns)
        assert (finding.code, finding.path) not in found(examination.report)
        assert examination.plan.left_behind == patterns


def test_a_part_that_getstate_makes_is_left_behind_without_its_holder():
    class Odd:
        def __getstate__(self):
            return {"rows": (n for n in range(3))}

    copy, report = arrived(SimpleNamespace(odd=Odd(), rate=2))
    assert (is_left(copy.odd.rows), copy.rate) == (True, 2)
    assert report.left_behind == ("self.odd.__getstate__()['rows']",)


def test_things_deep_in_a_long_list():
    rows = [{"n": n, "lock": threading.Lock()} for n in range(3000)]
    rows[1777]["stream"] = (n for n in ())
    copy, report = arrived(rows)
    assert report.left_behind == ("obj[1777]['stream']",)
    assert all(row["lock"].acquire(False) for row in copy)


def test_an_error_in_loading_names_the_path():
    def fail():
        raise OSError("no such disk")

    class Filled:
        def __setstate__(self, state):
            state["ok"] or fail()

    class Made:
        def __reduce__(self):
            return fail, ()

    good, bad = Filled(), Filled()
    good.ok, bad.ok, bad.data = True, False, SimpleNamespace(rows=numbers(1))
    for part in (bad, Made()):
        with pytest.raises(RuntimeError, match=r"load self\.parts\[1\]: OSError: no such disk"):
            arrived(SimpleNamespace(parts=[good, part, good], rest=nn.Linear(2, 2)), repair=False)


class Node:
    def __init__(self, **children):
        vars(self).update(children)


LEAVES = st.sampled_from(["number", "text", "array", "tensor", "lock", "stream", "again"])
NAMES = st.sampled_from(["a", "b", "drop"])
SHAPES = st.recursive(
    LEAVES,
    lambda inner: st.tuples(
        st.sampled_from(["dict", "list", "tuple", "node"]),
        st.dictionaries(NAMES, inner, min_size=1),
    ),
    max_leaves=12,
)


def build(shape, made, *, is_clean):
    """A clean twin has a marker for each lock and stream, and so pickles."""
    if isinstance(shape, tuple):
        parts = {name: build(each, made, is_clean=is_clean) for name, each in shape[1].items()}
        kinds = {"dict": parts, "list": [*parts.values()], "tuple": (*parts.values(),)}
        made.append(kinds.get(shape[0]) or Node(**parts))
    elif shape == "again" and made:
        return made[len(made) // 2]
    elif shape == "lock":
        made.append(io.StringIO("lock") if is_clean else threading.Lock())
    elif shape == "stream":
        made.append(io.StringIO("left") if is_clean else (n for n in ()))
    else:
        plain = {"text": "drop", "array": numbers(0.001), "tensor": torch.ones(len(made))}
        made.append(plain.get(shape, len(made)))
    return made[-1]


def outline(obj, seen, cut=None):
    """The structure, values and sharing of `obj`. What is named `cut` counts as left behind."""
    if is_left(obj) or (type(obj) is io.StringIO and obj.getvalue() == "left"):
        return "left"
    if type(obj) in (int, str):
        return obj
    if id(obj) in seen:
        return seen[id(obj)]
    seen[id(obj)] = len(seen)
    if type(obj) in (list, tuple):
        return [outline(item, seen, cut) for item in obj]
    if type(obj) in (dict, Node):
        items = (obj if type(obj) is dict else vars(obj)).items()
        return {
            k: "left" if k == cut and type(v) is not int else outline(v, seen, cut)
            for k, v in items
        }
    return obj.tolist() if hasattr(obj, "tolist") else "lock"


@settings(max_examples=40)
@given(SHAPES, st.booleans())
def test_the_rest_is_the_plain_round_trip_and_the_original_is_untouched(device, shape, leaves):
    messy, clean = (Node(top=build(shape, [], is_clean=each)) for each in (False, True))
    before = outline(messy, {})
    copy, _ = arrived(messy, leave=["*.drop", "*['drop']"] * leaves)
    plain = cloudpickle.loads(cloudpickle.dumps(clean))
    assert outline(copy, {}) == outline(plain, {}, "drop" if leaves else None)
    assert outline(messy, {}) == before
