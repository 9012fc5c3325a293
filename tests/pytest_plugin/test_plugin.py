import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

MODEL = """
import pytest, closure_probe as cp

class Model:
    def __init__(self):
        self.train_loader, self.val_loader = [bytes(200_000)], [bytes(50_000)]
        {extra}

    def train(self, config):
        return vars(self)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(pytester.mkdir("pages")))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(tests, *args, extra=""):
        pytester.makepyfile(test_it=MODEL.format(extra=extra) + tests)
        # Or pytest rewrites the assertions of the whole library, in every run.
        return pytester.runpytest_subprocess("-p", "closure_probe", "--assert=plain", *args)

    return run


def check(arguments=""):
    return f"def test_small(closure_budget): closure_budget(Model().train, {arguments})\n"


def test_the_limit_passes_and_one_byte_less_fails_with_the_report(run):
    result = run("""
@pytest.mark.parametrize("less", [0, 1])
def test_limit(closure_budget, less):
    train = Model().train
    total = cp.measure(train).total_bytes
    assert closure_budget(train, total - less).total_bytes == total
""")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.re_match_lines(
        [r".*is 250,\d+ B, over its budget of 250,\d+ B", ".*80%  self.train_loader"]
    )
    result.stdout.fnmatch_lines(
        ["*largest closures*", "*244.* KiB  Model.train  test_it.py::test_limit*"]
    )


@pytest.mark.parametrize(
    ("parts", "failure"),
    [
        ({"self.*_loader": "300kB", "self.val_loader[0]": "60kB"}, None),
        (
            {"self.*_loader": "100kB"},
            "self.train_loader is 195.3 KiB, over its budget of 97.7 KiB.",
        ),
        ({"self.*_lodaer": "1GB"}, "The pattern self.*_lodaer matches nothing"),
    ],
)
def test_parts(run, parts, failure):
    result = run(check(f"'1MB', parts={parts}"))
    result.assert_outcomes(passed=not failure, failed=bool(failure))
    assert not failure or failure in result.stdout.str()


def test_an_unpicklable_capture_fails(run):
    result = run(check(), extra="self.lock = __import__('threading').Lock()")
    result.stdout.fnmatch_lines(["*Ray cannot pickle self.lock.", "*1 failed*"])


def test_the_default_comes_from_the_flag_then_the_ini(run, pytester):
    pytester.makeini("[pytest]\nclosure_budget = 100 kB")
    run(check()).assert_outcomes(failed=1)
    run(check(), "--closure-budget=1MB").assert_outcomes(passed=1)
    run(check(), "--closure-budget=1MBx").stderr.fnmatch_lines(
        ["*--closure-budget: '1MBx' is not*"]
    )


def test_the_marker_checks_what_is_submitted_before_ray_starts(run):
    result = run("""
import contextlib, ray
from ray import tune

@pytest.mark.closure_budget("100kB")
def test_unguarded(): tune.run(Model().train)

@pytest.mark.closure_budget("1MB", parts={"self.val_loader": 10})
def test_guarded_and_swallowed():
    with cp.guard(), contextlib.suppress(BaseException):
        tune.run(Model().train)

@pytest.mark.closure_budget("1MB")
def test_within():
    with cp.guard(10, "raise"), pytest.raises(cp.ClosureTooLargeError):
        tune.run(Model().train)
    assert not ray.is_initialized()
""")
    result.assert_outcomes(failed=2, passed=1)
    result.stdout.fnmatch_lines(["Model.train is 244* over its budget*", "self.val_loader is 48*"])


def test_a_baseline_names_the_new_field_until_it_is_updated(run, pytester):
    run(check(), "--closure-update").assert_outcomes(passed=1)
    recorded = (pytester.path / "closure-baseline.json").read_text()
    assert len(recorded) < 1000
    run(check(), extra="self.note = bytes(5000)").assert_outcomes(passed=1)

    grown = {"extra": "self.cache = bytes(100_000)"}
    result = run(check(), **grown)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*Model.train grew by 97.7 KiB*", "*+97.7 KiB  self.cache  new"])
    page = re.search(r"open (\S+\.html)", result.stdout.str())[1]
    assert "self.cache" in Path(page).read_text()
    assert (pytester.path / "closure-baseline.json").read_text() == recorded

    run(check(), "--closure-tolerance=50%", **grown).assert_outcomes(passed=1)
    run(check(), "--closure-update", **grown).assert_outcomes(passed=1)
    run(check(), **grown).assert_outcomes(passed=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_released_baseline_works_however_it_was_saved(run, pytester, encoding):
    text = (Path(__file__).parents[1] / "released" / "baseline-1.json").read_text()
    (pytester.path / "closure-baseline.json").write_bytes(
        text.replace("\n", "\r\n\r\n").encode(encoding)
    )
    result = run(check(), extra="self.val_loader[0] *= 2")
    result.stdout.fnmatch_lines(
        ["*+48.8 KiB  self.val_loader*from 48.8 KiB to 97.7 KiB", "*1 failed*"]
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": "closure-probe-baseline", "ver', "truncated"),
        ("{\n<<<<<<< HEAD\n", "merge markers"),
        ('{"format": "closure-probe-baseline", "version": 9}', "newer"),
        (
            '{"format": "closure-probe-baseline", "version": 1, "tests": {"a": {"b": "c"}}}',
            "damaged",
        ),
    ],
)
@pytest.mark.slow
def test_a_bad_baseline_is_named_and_never_overwritten(run, pytester, text, cause):
    baseline = pytester.path / "closure-baseline.json"
    baseline.write_text(text)
    run(check()).stdout.fnmatch_lines([f"*closure-baseline.json *{cause}*", "*1 failed*"])
    run(check(), "--closure-update").stderr.fnmatch_lines([f"*closure-baseline.json *{cause}*"])
    assert baseline.read_text() == text


@pytest.mark.slow
def test_xdist_loses_no_update_and_junit_gets_sizes_as_text(run, pytester):
    tests = """
@pytest.mark.parametrize("n", range(20))
def test_many(closure_budget, n):
    train = lambda: n
    train.__qualname__ = "</script>\\x1b&"
    closure_budget(train)
    closure_budget(train)
"""
    run(tests, "--closure-update", "-k", "19").assert_outcomes(passed=1)
    result = run(
        tests, "-p", "xdist", "-n2", "--closure-update", "--junitxml=j.xml", "-k", "not 19"
    )
    result.assert_outcomes(passed=19)
    assert "\x1b" not in result.stdout.str()
    recorded = json.loads((pytester.path / "closure-baseline.json").read_text())["tests"]
    assert list(recorded) == sorted(f"test_it.py::test_many[{n}]" for n in range(20))
    assert all(len(entry) == 2 for entry in recorded.values())
    properties = ElementTree.parse(pytester.path / "j.xml").findall(".//property")
    assert len(properties) == 38
    assert properties[0].get("name") == "closure_bytes:</script>\\x1b&"
    assert int(properties[0].get("value")) > 100


def test_it_is_registered_and_imports_neither_ray_nor_torch(pytester):
    pytester.makepyfile("""
        import sys
        def test_light(closure_budget):
            assert not {"ray", "torch"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_an_idle_marker_warns_and_a_budget_of_zero_asks_for_absence(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.closure_budget("1MB")
        def test_idle(): ...

        @pytest.mark.parametrize("name", ["obj['gone']", "obj['kept']"])
        def test_absent(closure_budget, name):
            closure_budget({"kept": [1]}, parts={name: 0})
    """)
    result = pytester.runpytest()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*submitted nothing to Ray*", "FAILED*kept*"])


STORED = """
from ray import tune

def trainable():
    return tune.with_parameters(lambda config, data: None, data=vars(Model()))
"""


@pytest.mark.slow
def test_stored_data_has_a_budget_of_its_own_from_the_call_the_marker_or_the_flag(run):
    tests = """
def test_flag(closure_budget): closure_budget(trainable(), "20kB")
def test_call(closure_budget): closure_budget(trainable(), "20kB", stored="300kB")

@pytest.mark.closure_budget("20kB", stored="300kB")
def test_marker(closure_budget): closure_budget(trainable())
"""
    result = run(STORED + tests, "--closure-stored-budget=200kB")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ["*The stored data of lambda is 244.* over its budget*", "*80%  data[[]'train_loader'[]]*"]
    )


@pytest.mark.slow
def test_a_baseline_records_stored_data_and_one_without_it_passes(run, pytester):
    tests, path = STORED + "def test_it(closure_budget): closure_budget(trainable())", "base.json"
    run(tests, "--closure-update", "--closure-baseline", path).assert_outcomes(passed=1)
    grown = {"extra": "self.cache = bytes(100_000)"}
    result = run(tests, f"--closure-baseline={path}", **grown)
    result.stdout.fnmatch_lines(["*+97.7 KiB  data[[]'cache'[]]  new", "*1 failed*"])

    recorded = json.loads((pytester.path / path).read_text())
    del recorded["tests"]["test_it.py::test_it"]["lambda (stored)"]
    (pytester.path / path).write_text(json.dumps(recorded))
    run(tests, f"--closure-baseline={path}", **grown).assert_outcomes(passed=1)
