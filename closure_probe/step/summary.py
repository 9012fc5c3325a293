"""From a ledger to frozen data."""

from __future__ import annotations

import collections

from closure_probe.step import diagnosis, shortages
from closure_probe.step.diagnosis import Moment
from closure_probe.step.ledger import Account, Ledger
from closure_probe.step.places import source_at
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, Usage


def summarise(ledger: Ledger, error: BaseException | None = None) -> Usage:
    """The frozen figures of a ledger.

    `error` is the out-of-memory error that ended the trace, if one did.
    """
    moments = {n: Moment(a.at_peak, a.peak_ns, False) for n, a in ledger.accounts.items()}
    failure, main = None, main_device(ledger)
    findings: list[Finding] = []
    if error is not None:
        main, asked = shortages.device_of(error), shortages.asked_bytes(error)
        line, is_backward = shortages.users_line(error), False
        live = list(ledger.accounts[main].live.values()) if main in ledger.accounts else []
        moments[main] = Moment(live, ledger.end_ns, True)
        if ledger.shortage and isinstance(error, RuntimeError):
            event = ledger.shortage.event
            line, is_backward = event.place.line, event.is_backward
            moments[main] = Moment(ledger.shortage.live.get(main, []), event.time_ns, True)
            if diagnosis.is_mask_index(event.allocation.operators):
                findings.append(diagnosis.mask_finding("{}:{}".format(*line), asked))
        failure = Line(*line, asked, asked * is_backward, source_at(*line))

    moment = moments.setdefault(main, Moment([], 0, False))
    known = {finding.path for finding in findings}
    findings += (finding for finding in diagnosis.diagnose(moment) if finding.path not in known)
    order = sorted(moments, key=lambda name: (name != main, name))
    return Usage(
        tuple(
            _use(name, ledger.accounts.get(name), moments[name], ledger.start_ns) for name in order
        ),
        (*findings, *ledger.module_findings.values()),
        failure,
        tuple(sorted(ledger.gaps)),
    )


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
        tuple(
            Line(*line, size, backward[line], source_at(*line))
            for line, size in lines.most_common()
        ),
        tuple(ModuleUse(*module) for module in modules.most_common()),
        tuple((max(time_ns - start_ns, 0) / 1e9, level) for time_ns, level in account.timeline),
        account.baseline,
    )
