"""The public API as a user calls it. `test_typing.py` has mypy check this file; nothing runs it.

Each `type: ignore` marks a misuse that must be an error: mypy reports one that is not needed.
"""

from collections.abc import Callable
from pathlib import Path

from typing_extensions import assert_type

import closure_probe as cp


@cp.probe
def bare(config: dict[str, float]) -> float:
    return config["rate"]


@cp.probe(budget="1MB", on_oversize="raise")
def with_settings(config: dict[str, float]) -> float:
    return config["rate"]


@cp.trace_memory
def step(size: int) -> str:
    return "x" * size


def make_step(size: int) -> Callable[[], str]:
    return lambda: step(size)


assert_type(cp.__version__, str)
assert_type(bare({"rate": 0.1}), float)
assert_type(with_settings({"rate": 0.1}), float)
assert_type(step(3), str)
bare("rate")  # type: ignore[arg-type]
cp.guard(on_oversize="ignore")  # type: ignore[arg-type]

with cp.guard("10MB", "warn", copy_on_write=False, trace_memory=True) as guard:
    assert_type(guard.reports, list[cp.Report])
assert_type(cp.install(10**6), cp.Guard)
cp.uninstall()

report = cp.measure(bare, {"rate": 0.1}, memory=True)
assert_type(report.total_bytes, int)
assert_type(report["self"].children, tuple[cp.Node, ...])
assert_type(report.findings, tuple[cp.Finding, ...])
assert_type(report.diff(cp.Report.load(Path("older.json"))).changes, tuple[cp.Change, ...])
assert_type(cp.explain("params.pkl"), cp.Report)
report.name = "other"  # type: ignore[misc]

cp.register_describer(Path, lambda path: cp.Description("path", members={".name": path.name}))

with cp.trace_memory() as trace:
    step(3)
assert_type(trace.lines[0].lineno, int)
assert_type(cp.predict_memory(make_step, 512).largest_size_within("1GiB"), int)
assert_type(trace.tensors[0].held_by, str)
assert_type(cp.predict_memory(lambda size: make_step(size[0]), (8, 512)).fits("1GiB"), bool)

assert_type(cp.portable([1]), list[int])

try:
    bare({})
except cp.ClosureTooLargeError as error:
    assert_type(error.report, cp.Report | None)
