"""Each object of the corpus gets its report, and each fix in that works."""

import ast
import re
import sys

import pytest
import ray.tune  # noqa: F401  (with it, the advice is for Ray's users)
from helpers import examined, found

import closure_probe as cp

from .corpus import CASES, everyday, libraries  # noqa: F401

HEAVY = [pytest.mark.slow, pytest.mark.integration]


def as_parameter(case):
    marks = HEAVY if case.steps.__module__ == libraries.__name__ else []
    return pytest.param(case, marks=marks, id=case.steps.__name__)


def test_the_corpus_is_large_enough():
    assert len(CASES) >= 40


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [*map(as_parameter, CASES)])
def test_the_report_and_its_fixes(case, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "experiment", None)
    steps = case.steps(tmp_path)
    report = cp.measure(trainable := next(steps))
    print(report)
    assert case.culprit in (None, report.culprits[0].path)
    assert sorted(found(report)) == sorted(case.findings)
    headlines = [each.path for each in (*report.culprits, *report.findings)]
    assert not re.search(r"__getstate__|__reduce|wrapper:", " ".join(headlines))
    assert "closure_probe" not in caplog.text

    for finding in report.findings:
        assert case.findings[finding.code, finding.path] in finding.fix
        assert " ".join(finding.fix.split()) in " ".join(report.to_text(None).split())
        for options in offered_in(finding.fix):
            assert (finding.code, finding.path) not in found(examined(trainable, **options).report)
    if case.findings:
        mended = cp.measure(next(steps))
        assert found(mended) == []
        promised = sum(f.saves_bytes for f in report.findings if f.code != "module-global")
        saved = report.total_bytes - mended.total_bytes
        assert not promised or saved == pytest.approx(promised, abs=report.total_bytes / 10)


def offered_in(fix):
    if "repair=True" in fix:
        yield {"repair": True}
    if leave := re.search(r"leave=(\[.*?['\"]\])[ .]", fix):
        yield {"leave": ast.literal_eval(leave[1])}
