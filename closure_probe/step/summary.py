"""From a ledger to frozen data."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from closure_probe.sizes import format_size
from closure_probe.step import diagnosis, shortages
from closure_probe.step.diagnosis import Moment
from closure_probe.step.ledger import Account, Ledger
from closure_probe.step.places import shown_name, source_at
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, Usage

_NEGLIGIBLE_BYTES = 2**20


def summarise(ledger: Ledger, error: BaseException | None = None) -> Usage:
    """The frozen figures of a ledger.

    `error` is the out-of-memory error that ended the trace, if one did.
    """
    moments = {n: Moment(a.at_peak, a.peak_ns, False) for n, a in ledger.accounts.items()}
    failure, main, unused = None, main_device(ledger), None
    findings: list[Finding] = []
    if error is not None:
        main, moment, failure, unused, findings = _ran_out(ledger, error)
        moments[main] = moment

    moment = moments.setdefault(main, Moment([], 0, False))
    known = {finding.path for finding in findings if finding.code == "mask-indexing"}
    findings += (finding for finding in diagnosis.diagnose(moment) if finding.path not in known)
    order = sorted(moments, key=lambda name: (name != main, name))
    first, *others = (_use(n, ledger.accounts.get(n), moments[n], ledger.start_ns) for n in order)
    return Usage(
        (dataclasses.replace(first, unused_bytes=unused), *others),
        (*findings, *ledger.module_findings.values()),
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
    asked, accounts = shortages.asked_bytes(error), ledger.accounts
    if not (ledger.shortage and shortages.is_caused_by(error, ledger.shortage)):
        latest_first = sorted(accounts, key=lambda name: -accounts[name].timeline[-1][0])
        device, line = shortages.device_of(error, latest_first), shortages.users_line(error)
        live = list(accounts[device].live.values()) if device in accounts else []
        failure = _line(line, asked, 0)
        return _RanOut(device, Moment(live, ledger.end_ns, True), failure, None, [])

    event, live_by_device, _ = ledger.shortage
    failed, line = event.allocation, event.place.line
    asked, path, findings = failed.size or asked, f"{shown_name(line[0])}:{line[1]}", []
    unused = None if failed.device == "cpu" else failed.reserved - failed.total
    if shortages.is_fragmentation(error, failed):
        findings.append(diagnosis.fragmentation_finding(path, asked, unused or 0))
    if diagnosis.is_mask_index(failed.operators):
        findings.append(diagnosis.mask_finding(path, asked))
    moment = Moment(live_by_device.get(failed.device, []), event.time_ns, True)
    failure = _line(line, asked, asked * event.is_backward)
    return _RanOut(failed.device, moment, failure, unused, findings)


def _line(line: tuple[str, int], size: int, backward: int) -> Line:
    return Line(shown_name(line[0]), line[1], size, backward, source_at(*line))


def _unheard(ledger: Ledger) -> Iterator[str]:
    for device, account in ledger.accounts.items():
        if account.most_unheard > max(_NEGLIGIBLE_BYTES, account.peak // 100):
            size = format_size(account.most_unheard)
            yield f"{size} on {device} were allocated unseen, most likely by another thread."


def main_device(ledger: Ledger) -> str:
    peaks = {name: account.peak for name, account in ledger.accounts.items() if name != "cpu"}
    return max(peaks, key=peaks.__getitem__) if any(peaks.values()) else "cpu"


def _use(device: str, account: Account | None, moment: Moment, start_ns: int) -> DeviceUse:
    if account is None:
        return DeviceUse(device)
    lines: collections.Counter[tuple[str, int]] = collections.Counter()
    backward: collections.Counter[tuple[str, int]] = collections.Counter()
    modules: collections.Counter[str] = collections.Counter()
    for block in moment.blocks:
        place = block.event.place
        lines[place.line] += block.size
        backward[place.line] += block.size * block.event.is_backward
        modules[place.module] += block.size
    del modules[""]
    return DeviceUse(
        device,
        account.peak,
        tuple(_line(line, size, backward[line]) for line, size in lines.most_common()),
        tuple(ModuleUse(*module) for module in modules.most_common()),
        tuple((max(time_ns - start_ns, 0) / 1e9, level) for time_ns, level in account.timeline),
        account.baseline,
    )
