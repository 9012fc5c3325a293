"""From a ledger to frozen data."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from closure_probe.sizes import format_size
from closure_probe.step import out_of_memory
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocation_log import Ledger
from closure_probe.step.analysis.allocations import Block, total
from closure_probe.step.analysis.snapshot import Moment
from closure_probe.step.analysis.tensors import grouped, line_of
from closure_probe.step.findings import diagnose, statements
from closure_probe.step.recording.places import shown_name
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, Usage

_NEGLIGIBLE_BYTES = 2**20


def summarise(ledger: Ledger, error: BaseException | None = None) -> Usage:
    """The frozen figures of a ledger.

    `error` is the out-of-memory error that ended the trace, if one did.
    """
    moments = {device: Moment.of(ledger, device) for device in ledger.accounts}
    failure, main, unused = None, main_device(ledger), None
    findings: list[Finding] = []
    if error is not None:
        main, moment, failure, unused, findings = _ran_out(ledger, error)
        moments[main] = moment

    moment = moments.setdefault(main, Moment(ledger))
    known = {finding.path for finding in findings if finding.code != "fragmentation"}
    findings += (finding for finding in diagnose(moment) if finding.path not in known)
    order = sorted(moments, key=lambda name: (name != main, name))
    first, *others = (_traced_use(name, moments[name]) for name in order)
    return Usage(
        (dataclasses.replace(first, unused_bytes=unused), *others),
        tuple(sorted([*findings, *ledger.models.findings.values()], key=lambda f: f.is_choice)),
        failure,
        tuple(sorted({*ledger.gaps, *_unheard(ledger)})),
    )


class _RanOut(NamedTuple):
    device: str
    moment: Moment
    failure: Line
    unused_bytes: int | None
    findings: list[Finding]


def _ran_out(ledger: Ledger, error: BaseException) -> _RanOut:
    """What the failed allocation says, where the profiler saw it, and else what the error does."""
    asked, accounts = out_of_memory.asked_bytes(error), ledger.accounts
    if not (ledger.shortage and out_of_memory.is_caused_by(error, ledger.shortage)):
        latest_first = sorted(
            accounts, key=lambda name: -accounts[name].timeline.points[-1].time_ns
        )
        device, line = out_of_memory.device_of(error, latest_first), out_of_memory.users_line(error)
        now = accounts[device].position if device in accounts else 0, ledger.end_ns
        return _RanOut(device, Moment.of(ledger, device, now), line_of(line, asked), None, [])

    event, positions = ledger.shortage
    failed, line = event.allocation, event.place.line
    asked, path, findings = failed.size or asked, f"{shown_name(line[0])}:{line[1]}", []
    unused = None if failed.device == "cpu" else failed.reserved - failed.total
    if out_of_memory.is_fragmentation(error, failed):
        findings.append(statements.fragmentation_finding(path, asked, unused or 0))
    if statements.is_mask_index(failed.operators):
        findings.append(statements.mask_finding(path, asked))
    if statements.is_copied_view(failed):
        findings.append(statements.copy_finding(path, failed, asked, asked))
    moment = Moment.of(ledger, failed.device, (positions.get(failed.device, 0), event.time_ns))
    inner = (line_of(event.place.inner, asked),) if event.place.inner else ()
    failure = line_of(line, asked, asked * event.is_backward, inner)
    return _RanOut(failed.device, moment, failure, unused, findings)


def _unheard(ledger: Ledger) -> Iterator[str]:
    for device, account in ledger.accounts.items():
        if account.most_unheard > max(_NEGLIGIBLE_BYTES, account.peak // 100):
            size = format_size(account.most_unheard)
            yield f"{size} on {device} were allocated unseen, most likely by another thread."


def main_device(ledger: Ledger) -> str:
    peaks = {name: account.peak for name, account in ledger.accounts.items() if name != "cpu"}
    return max(peaks, key=peaks.__getitem__) if any(peaks.values()) else "cpu"


def use_at(device: str, moment: Moment) -> DeviceUse:
    """What is live at `moment`, taken as the peak."""
    by_line = grouped(moment.blocks, lambda block: block.place.line)
    by_module = grouped(moment.blocks, lambda block: block.place.module)
    by_role = grouped(moment.blocks, lambda block: block.role)
    return DeviceUse(
        device,
        moment.bytes,
        tuple(_line(line, blocks) for line, blocks in by_line.items()),
        tuple(ModuleUse(name, total(blocks)) for name, blocks in by_module.items() if name),
        tensors=tensors.largest(moment),
        parts={role: total(blocks) for role, blocks in by_role.items()},
    )


def _line(line: tuple[str, int], blocks: Sequence[Block]) -> Line:
    by_inner = grouped(blocks, lambda block: block.place.inner)
    inner = (line_of(at, total(each), _backward(each)) for at, each in by_inner.items() if at)
    return line_of(line, total(blocks), _backward(blocks), tuple(inner))


def _backward(blocks: Sequence[Block]) -> int:
    return total(block for block in blocks if block.event.is_backward)


def _traced_use(device: str, moment: Moment) -> DeviceUse:
    if (account := moment.ledger.accounts.get(device)) is None:
        return DeviceUse(device)
    start_ns, timeline = moment.ledger.start_ns, account.timeline
    return dataclasses.replace(
        use_at(device, moment),
        peak_bytes=account.peak,
        timeline=tuple((max(p.time_ns - start_ns, 0) / 1e9, p.level) for p in timeline.points),
        timeline_by_role=timeline.by_role(account.live.values()),
        baseline_bytes=account.baseline,
    )
