"""Breaking down a pickle file without running it."""

import bz2
import collections
import contextlib
import gzip
import lzma
import os
import pickle
import tracemalloc
import types

import joblib
import numpy as np
import pytest
import torch
from helpers import MIB, assert_adds_up, cloudpickle, culprits, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import tune

import closure_probe as cp
from closure_probe.capture.pickles import reading


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    path = tmp_path_factory.mktemp("pickles") / "some.pkl"

    def explain(data):
        path.write_bytes(data)
        report = cp.explain(path)
        assert report.total_bytes == len(data)
        assert_adds_up(report)
        return report

    return explain


def sample(mib):
    shared = numbers(mib)
    holder = types.SimpleNamespace(model=torch.nn.Sequential(torch.nn.Linear(int(mib * 512), 64)))
    holder.itself = holder
    small = collections.OrderedDict(a={1, 2}, b=frozenset("x"), c=(1.5, None, 10**30, b"x"))
    return {"data": shared, "again": [shared], "holder": holder, "small": small}


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol(explained, protocol):
    report = explained(pickle.dumps(sample(1), protocol))
    assert culprits(report) == ["obj['data']", "obj['holder'].model"]
    assert report["obj['data']"].also_at == ("obj['again'][0]",)
    assert report["obj['data']"].retained_bytes == 0
    weight = report["obj['holder'].model[0].weight"]
    assert (weight.kind, weight.summary) == ("tensor", "[64, 512]")


def test_a_cloudpickled_closure_names_its_variables(explained):
    class Search:
        def train(self, config):
            return table

    table, search = numbers(2), Search()
    search.rows = numbers(1)
    report = explained(cloudpickle.dumps(search.train))
    assert culprits(report) == ["train:table", "obj.__self__.rows"]


def test_many_small_items_are_one_culprit_and_a_heavy_one_keeps_its_index(explained):
    rows = [{"id": n, "tags": [str(n)]} for n in range(20_000)]
    report = explained(pickle.dumps({"rows": rows, "last": rows[-1], "n": 1}))
    assert culprits(report) == ["obj['rows']"]
    rows[15_000] = bytes(20 * MIB)
    assert culprits(explained(pickle.dumps(rows)))[0] == "obj[15000]"


def test_tunes_own_files(cluster, tmp_path):
    table = numbers(2)
    run_config = tune.RunConfig(
        "job", str(tmp_path), verbose=0, stop=lambda trial, result: len(table) > 0
    )
    tuner = tune.Tuner(lambda config: 1, param_space={"data": numbers(1)}, run_config=run_config)
    [result] = tuner.fit()
    assert culprits(cp.explain(f"{result.path}/params.pkl")) == ["obj['data']"]
    report = cp.explain(tmp_path / "job" / "tuner.pkl")
    assert culprits(report) == ["lambda:table"]
    assert report["obj['_run_config'].stop"].bytes > 2 * MIB


def test_nothing_is_run(explained, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert explained(pickle.dumps(Folder())).root.type_name == "mkdir"
    assert not (tmp_path / "made").exists()


def test_deep_nesting_and_plain_values(explained):
    assert explained(b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b".").root.kind == "container"
    for value in (None, 5, "text", print):
        explained(pickle.dumps(value))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"hello.", "not a pickle of protocol 2 to 5"),
        (pickle.dumps([1], 0), "not a pickle of protocol 2 to 5"),
        (b"PK\x03\x04", "not a zip file"),
        (pickle.dumps(bytes(1000))[:500], "truncated"),
        (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little") + b".", "runs past its end"),
        (b"\x80\x04\x95" + (2**63).to_bytes(8, "little") + b"N.", "runs past its end"),
        (pickle.dumps(1) * 2, "more bytes follow"),
        (b"\x80\x04h\x07.", "do not build an object"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(explained, data, cause):
    with pytest.raises(cp.FormatError, match=f"some.pkl .*{cause}"):
        explained(data)


SEEDS = [cloudpickle.dumps([sample(1 / 512), lambda x=1: sample], protocol) for protocol in (2, 5)]
OPCODES = b"(]})0 12NRabeshqrtu\x81\x85\x86\x87\x8c\x8e\x8f\x90\x93\x94.K\x00\x01"


@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(OPCODES)), max_size=3),
)
@settings(max_examples=200)
@pytest.mark.slow
def test_fuzzed_files_give_a_report_or_a_format_error(explained, seed, edits):
    data = bytearray(seed)
    for where, value in edits:
        data[int(where * (len(data) - 1))] = value
    tracemalloc.start()
    try:
        with contextlib.suppress(cp.FormatError):
            assert str(explained(bytes(data)))
        assert tracemalloc.get_traced_memory()[1] < 5 * MIB
    finally:
        tracemalloc.stop()


@given(
    st.lists(
        st.sampled_from([*(bytes([c]) for c in b"(]})2NRabeostu0\x85\x86\x94"), b"h\x00", b"h\x01"])
    )
)
@settings(max_examples=1000)
@pytest.mark.slow
def test_any_sequence_of_opcodes_gives_a_report_or_a_format_error(explained, opcodes):
    with contextlib.suppress(cp.FormatError):
        explained(b"\x80\x04(]\x94}\x94N\x85\x94" + b"".join(opcodes) + b"t.")


@pytest.mark.parametrize("instance", [b"(cold\nModel\nK\x01o", b"(K\x01iold\nModel\n"])
def test_an_instance_of_an_old_style_class(explained, instance):
    state = pickle.dumps({"weights": "w" * 10**5}, 2)[2:-1]
    report = explained(b"\x80\x02" + instance + state + b"b.")
    assert (report.root.type_name, culprits(report)) == ("Model", ["obj.weights"])


STATE = {
    "big": np.arange(100_000.0),
    "rest": {"names": np.array(["a", None]), "n": np.ones(3, "U2")},
}
SAVERS = {
    "joblib": lambda path: joblib.dump(STATE, path),
    "joblib with zlib": lambda path: joblib.dump(STATE, path, compress=3),
    "joblib with gzip": lambda path: joblib.dump(STATE, path, compress=("gzip", 1)),
    "gzip": lambda path: path.write_bytes(gzip.compress(pickle.dumps(STATE), 1)),
    "bz2": lambda path: path.write_bytes(bz2.compress(pickle.dumps(STATE), 1)),
    "xz": lambda path: path.write_bytes(lzma.compress(pickle.dumps(STATE), preset=0)),
    "torch": lambda path: torch.save({"big": (big := torch.ones(200_000)), "view": big[:5]}, path),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_the_files_that_people_have(tmp_path, save):
    save(path := tmp_path / "saved")
    report = cp.explain(path)
    assert report.culprits[0].path == "obj['big']"
    assert report["obj['big']"].bytes == pytest.approx(report.total_bytes, rel=0.01)
    assert report.total_bytes == pytest.approx(800_000, rel=0.01)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(cp.FormatError, match=r"truncated|could not be unpacked"):
        cp.explain(path)


def test_what_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_UNPACKED_BYTES", 500_000)
    SAVERS["gzip"](path := tmp_path / "saved")
    with pytest.raises(cp.FormatError, match="more than the limit of 488"):
        cp.explain(path)
