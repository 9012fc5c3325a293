"""`leave` reaches every match on the live objects, whatever a report would have sampled."""

import collections
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import ray
from helpers import arrived, examined, found, numbers

import closure_probe as cp

COUNT = 2100


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("id", "raw")

    def __init__(self, id, raw):
        self.id, self.raw = id, raw


class Rows(list):
    pass


Row = collections.namedtuple("Row", "id raw")


def is_left(value):
    return repr(value).startswith("<left behind")


def items_of(container):
    return list(container.values() if isinstance(container, dict) else container)


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "subclass": Rows,
    "deque": collections.deque,
    "dict": lambda rows: {f"row {n}": row for n, row in enumerate(rows)},
    "ordered dict": lambda rows: collections.OrderedDict(enumerate(rows)),
    "untypable keys": lambda rows: {frozenset([n]): row for n, row in enumerate(rows)},
    "object array": lambda rows: np.fromiter(rows, object),
}


@pytest.mark.parametrize(
    "make_row",
    [
        Holder,
        *(
            pytest.param(cls, marks=pytest.mark.slow)
            for cls in (Slotted, Row, types.SimpleNamespace)
        ),
    ],
)
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_item_of_a_long_container_is_reached(container, make_row):
    held = Holder(rows=CONTAINERS[container](make_row(id=n, raw=[n]) for n in range(COUNT)))
    copy, report = arrived(held, repair=False, leave=["self.rows[*].raw"])
    assert [(row.id, is_left(row.raw)) for row in items_of(copy.rows)] == [
        (n, True) for n in range(COUNT)
    ]
    assert len(report.left_behind) == COUNT
    assert [row.raw for row in items_of(held.rows)] == [[n] for n in range(COUNT)]


@pytest.mark.parametrize("position", [0, 1777, COUNT - 1])
def test_one_item_can_be_named_whether_or_not_it_is_sampled(position):
    held = Holder(rows=[{"raw": f"text {n}"} for n in range(COUNT)])
    copy, report = arrived(held, repair=False, leave=[pattern := f"self.rows[{position}]['raw']"])
    assert [n for n, row in enumerate(copy.rows) if is_left(row["raw"])] == [position]
    assert report.left_behind == (pattern,)


def test_every_name_of_a_shared_object_is_reached_and_no_other():
    data = numbers(1)
    held = Holder(clients=[Holder(data=data) for _ in range(50)], kept=data)
    copy, _ = arrived(held, repair=False, leave=["self.clients[*].data"])
    assert all(is_left(client.data) for client in copy.clients)
    assert (copy.kept == data).all()


def test_a_pattern_goes_through_any_name_of_a_shared_holder():
    shared = Holder(cache=[1], size=[2])
    copy, _ = arrived(
        Holder(a=shared, far=[[shared]]), repair=False, leave=["self.far[0][0].cache"]
    )
    assert (is_left(copy.a.cache), copy.a.size) == (True, [2])


def test_a_search_through_a_cycle_ends():
    held = Holder(cache=[1])
    held.me = held
    copy, _ = arrived(held, repair=False, leave=["*cache"])
    assert copy.me is copy
    assert is_left(copy.cache)


def test_the_variables_of_unsampled_functions_are_reached():
    def make(n):
        table = [n]

        def lookup():
            return table

        return lookup

    copy, _ = arrived(
        Holder(lookups=[make(n) for n in range(COUNT)]), repair=False, leave=["lookup:table*"]
    )
    assert all(is_left(lookup()) for lookup in copy.lookups)


def test_a_state_that_is_made_anew_for_each_pickle():
    class Packs:
        def __getstate__(self):
            return {"rows": [{"raw": numbers(0.1), "id": n} for n in range(3)]}

    copy, _ = arrived(
        Holder(packs=Packs()), repair=False, leave=["self.packs.__getstate__()['rows'][*]['raw']"]
    )
    assert [(row["id"], is_left(row["raw"])) for row in copy.packs.rows] == [
        (n, True) for n in range(3)
    ]


def test_a_search_reads_only_what_its_pattern_walks():
    class Counted:
        pass

    described = []
    cp.register_describer(Counted, lambda obj: described.append(obj) or cp.Description("thing"))
    held = Holder(cache=[1], many=[Counted() for _ in range(50_000)])
    examined(held, leave=["self.cache"])
    assert len(described) < 25_000
    examined(held, leave=["self.*.cache"])
    assert len(described) > 50_000


def test_what_cannot_be_cut_is_warned_of_and_not_reported_as_left(cluster):
    frame = pd.DataFrame({"rows": [[1], [2]]})
    with cp.guard(leave=["frame['rows'].iloc[0]"]) as guard:
        with pytest.warns(cp.ClosureSizeWarning, match=r"cannot take frame\['rows'\].iloc\[0\]"):
            result = ray.remote(lambda: frame["rows"].tolist()).remote()
        assert ray.get(result) == [[1], [2]]
    assert guard.reports[0].left_behind == ()


def test_a_column_cannot_be_left_and_the_warning_says_so(cluster):
    frame = pd.DataFrame({"price": np.arange(10_000)})
    said = pytest.warns(cp.ClosureSizeWarning, match="only a part of its holder")
    with cp.guard(leave=["frame['price']"]), said:
        assert ray.get(ray.remote(lambda: frame["price"][3]).remote()) == 3


@pytest.mark.slow
def test_a_weak_reference_to_an_unsampled_item_is_rebuilt():
    items = [np.array([n]) for n in range(COUNT * 10)]
    copy, _ = arrived({"items": items, "ref": weakref.ref(items[17_777])})
    assert copy["ref"]() is copy["items"][17_777]


@pytest.mark.parametrize("name", ["param_space_lock", "self_lock", "fn_args_lock"])
def test_advice_does_not_depend_on_how_a_name_begins(name):
    def fix_for(name):
        scope = {"__name__": "__main__", name: threading.Lock()}
        exec(f"def train(config): return {name}", scope)
        report = cp.measure(scope["train"], {"rate": 1})
        assert found(report) == [("unpicklable", name)]
        return report.findings[0].fix.replace(name, "NAME")

    assert fix_for(name) == fix_for("lock_of_mine")
    assert "repair=True" in fix_for(name)
