"""Saved reports, and differences between reports."""

import contextlib
import json
import os
import types
from pathlib import Path

import pytest
from helpers import MIB, numbers
from hypothesis import given
from hypothesis import strategies as st

import closure_probe as cp

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def report():
    data = {"a": numbers(1), "é\n</script>": [numbers(0.2)[::2]], "device": "cuda:1"}
    data["again"] = data["a"]
    return cp.measure(lambda config: data, {"x": numbers(2)}, memory=True)


def test_a_round_trip_loses_nothing(report, tmp_path):
    assert cp.Report.from_dict(json.loads(json.dumps(report.to_dict()))) == report
    report.save(tmp_path / "report.json")
    assert cp.Report.load(tmp_path / "report.json") == report
    assert os.listdir(tmp_path) == ["report.json"]


def test_a_released_file_opens_whole():
    saved = RELEASED / "report-1.json"
    loaded = cp.Report.load(saved)
    assert loaded.to_dict() == json.loads(saved.read_text())
    assert loaded["self.history"].retained_bytes > 2 * MIB


def test_no_data_value_is_saved():
    rows = {f"person{n}@example.org": [f"secret {n}"] for n in range(1000)}
    saved = json.dumps(cp.measure({"token": "secret", "pin": 987654321, "rows": rows}).to_dict())
    assert not any(value in saved for value in ("secret", "987654321", "example.org"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_it_reads_however_it_was_saved(report, tmp_path, encoding):
    text = json.dumps(report.to_dict(), indent=1, ensure_ascii=False).replace("\n", "\r\n\r\n")
    (tmp_path / "r.json").write_bytes(f"\r\n{text}\r\n".encode(encoding))
    assert cp.Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "\n", "is empty"),
        (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1), "merge markers from line 2"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2, which is newer"),
        (lambda text: text.replace('"own_bytes": ', '"own_bytes": 1', 1), "do not add up"),
        (lambda text: text.replace('"kind"', '"sort"'), "'kind' is missing"),
        (lambda text: "[]", "not a closure_probe report"),
        (lambda text: "name,size\n", "is not JSON"),
        (lambda text: "[" * 10**6, "not JSON that can be read"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(report, tmp_path, spoil, cause):
    (tmp_path / "bad.json").write_text(spoil(json.dumps(report.to_dict(), indent=1)))
    with pytest.raises(cp.FormatError, match=f"bad.json .*{cause}"):
        cp.Report.load(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_cut_anywhere_is_called_truncated(report, tmp_path, encoding):
    whole = json.dumps(report.to_dict(), indent=1).encode(encoding)
    for length in range(7, len(whole), 13):
        (tmp_path / "cut.json").write_bytes(whole[:length])
        with pytest.raises(cp.FormatError, match="is truncated"):
            cp.Report.load(tmp_path / "cut.json")


@given(st.data(), st.sampled_from([None, -1, 10**400, 1.5, "x", [], [None], {}, True]))
def test_any_wrong_value_is_refused_or_harmless(report, data, value):
    saved = report.to_dict()
    holder = data.draw(st.sampled_from([saved, *saved["nodes"], *saved["findings"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = value
    with contextlib.suppress(cp.FormatError):
        loaded = cp.Report.from_dict(saved)
        assert str(loaded)
        assert loaded.to_html()


def test_a_failed_write_leaves_the_old_file(script, tmp_path):
    (tmp_path / "report.json").write_text("old")
    script("""
        import os, resource, closure_probe as cp
        report = cp.measure([[n] for n in range(200)])
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        try:
            report.save("report.json")
        except OSError as error:
            assert error.filename == "report.json"
    """)
    assert sorted(os.listdir(tmp_path)) == ["report.json", "script.py"]
    assert (tmp_path / "report.json").read_text() == "old"


def test_a_diff_names_the_few_changes():
    def state(count):
        return {f"layer{n}": numbers(0.1 * count) for n in range(40)}

    model = types.SimpleNamespace(fisher=state(1), same=state(1), old=numbers(1), less=numbers(3))
    older = cp.measure(model)
    model.fisher, model.cache, model.less = state(2), {"rows": numbers(8)}, numbers(1)
    del model.old
    diff = cp.measure(model).diff(older)
    assert [(change.path, round(change.delta_bytes / MIB)) for change in diff.changes] == [
        ("self.cache", 8),
        ("self.fisher", 4),
        ("self.old", -1),
        ("self.less", -2),
    ]
    lines = str(diff).splitlines()
    assert "grew by 9.0 MiB" in lines[0]
    assert lines[2].split() == ["+8.0", "MiB", "self.cache", "new"]
    assert older.diff(older).changes == ()


def test_a_reference_from_inside_an_object_is_no_other_holder_once_saved(tmp_path):
    ring, rings = {"data": bytes(10_000)}, {}
    ring["next"] = rings["first"] = ring
    cp.measure(lambda config: (ring, rings)).save(tmp_path / "report.json")
    node = cp.Report.load(tmp_path / "report.json")["ring"]
    assert (node.cycles_at, node.other_holders) == (("ring['next']",), ["rings['first']"])
