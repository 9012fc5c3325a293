"""Turn a finished allocation log into the frozen `Usage` that a trace shows."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from closure_probe.capture.objects.referrers import Holder
from closure_probe.report import trace_text
from closure_probe.sizes import format_size
from closure_probe.step import out_of_memory
from closure_probe.step.analysis import tensors
from closure_probe.step.analysis.allocation_log import AllocationLog, Stock
from closure_probe.step.analysis.allocations import Allocation, total
from closure_probe.step.analysis.snapshot import Failure, PeakSnapshot
from closure_probe.step.analysis.tensors import grouped, line_of
from closure_probe.step.findings import diagnose, is_leak, statements
from closure_probe.step.recording.places import shown_name
from closure_probe.tree import Finding
from closure_probe.usage import DeviceUse, Line, ModuleUse, Usage

_NEGLIGIBLE_BYTES, _MOST_HOLDERS = 2**20, 5
_OF_THE_DEVICE = ("fragmentation", "memory-cap")


def summarise(log: AllocationLog, error: BaseException | None = None) -> Usage:
    """The peak, tensors, timeline and findings of an allocation log, as frozen data.

    `error` is the out-of-memory error that ended the trace, if one did.
    """
    snapshots = {device: PeakSnapshot.of(log, device) for device in log.devices}
    failure, main, unused = None, log.main_device, None
    findings: list[Finding] = []
    if error is not None:
        main, snapshot, failure, unused, findings = _ran_out(log, error)
        snapshots[main] = snapshot

    snapshot = snapshots.setdefault(main, PeakSnapshot(log))
    known = {finding.path for finding in findings if finding.code not in _OF_THE_DEVICE}
    findings += (finding for finding in diagnose(snapshot) if finding.path not in known)
    if any(map(is_leak, findings)):  # it would fill the pieces too
        findings = [finding for finding in findings if finding.code != "fragmentation"]
    order = sorted(snapshots, key=lambda name: (name != main, name))
    first, *others = (_traced_use(name, snapshots[name]) for name in order)
    return Usage(
        (dataclasses.replace(first, unused_bytes=unused), *others),
        tuple(sorted([*findings, *log.models.findings.values()], key=lambda f: f.is_choice)),
        failure,
        tuple(sorted({*log.gaps, *_unseen_memory(log)})),
        tuple(_notes(log, main, snapshot, error)),
    )


class _RanOut(NamedTuple):
    device: str
    snapshot: PeakSnapshot
    failure: Line
    unused_bytes: int | None
    findings: list[Finding]


def _ran_out(log: AllocationLog, error: BaseException) -> _RanOut:
    """Describe where memory ran out, and what was live then.

    The failed allocation tells the most, if the profiler recorded it. Otherwise the error's message
    and traceback have to do.
    """
    asked, devices = out_of_memory.asked_bytes(error), log.devices
    if not (log.failure and out_of_memory.is_caused_by(error, log.failure)):
        used = (name for name in devices if devices[name].peak)
        latest_first = sorted(used, key=lambda name: -devices[name].timeline.points[-1].time_ns)
        device, line = out_of_memory.device_of(error, latest_first), out_of_memory.users_line(error)
        now = devices[device].position if device in devices else 0
        return _RanOut(device, PeakSnapshot.of(log, device, now), line_of(line, asked), None, [])

    event, positions = log.failure
    failed, line = event.record, event.place.line
    asked, path, findings = failed.size or asked, f"{shown_name(line[0])}:{line[1]}", []
    unused = None if failed.device == "cpu" else failed.reserved - failed.total
    if out_of_memory.is_fragmentation(error, failed):
        findings.append(statements.fragmentation_finding(path, asked, unused or 0))
    elif allowed := out_of_memory.binding_cap(error):
        findings.append(statements.cap_finding(path, allowed))
    if failed.is_broadcast:
        findings.append(statements.broadcast_finding(path, asked, asked, is_reduced=False))
    if statements.is_mask_index(failed.operators):
        findings.append(statements.mask_finding(path, asked))
    if statements.is_copied_view(failed):
        findings.append(statements.copy_finding(path, failed, asked, asked))
    snapshot = PeakSnapshot.of(log, failed.device, positions.get(failed.device, 0))
    if not any(finding.saves_bytes >= asked for finding in findings):
        room = None if unused is None else out_of_memory.room_left(error, failed)
        wanted = Failure(Allocation(event, asked, snapshot.position + 0.5), room)
        snapshot = dataclasses.replace(snapshot, failure=wanted)
    inner = (line_of(event.place.inner, asked),) if event.place.inner else ()
    failure = line_of(line, asked, asked if event.is_backward else 0, inner)
    return _RanOut(failed.device, snapshot, failure, unused, findings)


def _notes(
    log: AllocationLog, device: str, snapshot: PeakSnapshot, error: BaseException | None
) -> Iterator[str]:
    if log.failure and not (error and out_of_memory.is_caused_by(error, log.failure)):
        where = trace_text.where(line_of(log.failure.event.place.line, 0))
        yield f"Memory ran out at {where}, and the program went on."
    elif log.has_unfollowed_failure and not error:
        yield "Memory ran out between windows, and the program went on."
    if error and (size := out_of_memory.held_by_others(error, device)):
        yield f"Other processes have about {format_size(size)} of this GPU."
    if not error and device in log.devices and log.devices[device].has_missed_peak:
        yield (
            "That peak came between the windows in which this trial was followed. The rest is for "
            f"the highest point inside one, {format_size(snapshot.bytes)}."
        )
    yield from sorted(log.notes)
    if held := _by_variable([stock for stock in log.stocks if stock.device == device], snapshot):
        yield f"From before the trace{' or between windows' if log.has_paused else ''}: {held}."


def _by_variable(stocks: Sequence[Stock], snapshot: PeakSnapshot) -> str:
    """The few variables that hold most of `stocks`, each with its bytes."""
    by_root = collections.defaultdict(list)
    for stock in stocks:
        by_root[stock.holder.how, stock.holder.path.start].append(stock)
    sizes: collections.Counter[Holder] = collections.Counter()
    for (how, _), group in by_root.items():
        paths = [stock.holder.path for stock in group]
        shared = max(
            n for n in range(len(paths[0].steps) + 1) if len({p.up_to(n) for p in paths}) == 1
        )
        sizes[Holder(how, paths[0].up_to(shared))] = sum(stock.size for stock in group)
    enough = max((snapshot.bytes + sizes.total()) / 50, _NEGLIGIBLE_BYTES)
    largest = [pair for pair in sizes.most_common(_MOST_HOLDERS) if pair[1] >= enough]
    return ", ".join(f"{holder} holds {format_size(size)}" for holder, size in largest)


def _unseen_memory(log: AllocationLog) -> Iterator[str]:
    """A sentence for each GPU that held noticeably more than the profiler reported."""
    for device, device_log in log.devices.items():
        if device_log.most_unseen > max(_NEGLIGIBLE_BYTES, device_log.peak // 100):
            size = format_size(device_log.most_unseen)
            yield f"{size} on {device} were allocated unseen, most likely by another thread."


def use_at(device: str, snapshot: PeakSnapshot) -> DeviceUse:
    """The allocations that are live in `snapshot`, by line, module, tensor and role."""
    by_line = grouped(snapshot.allocations, lambda allocation: allocation.place.line)
    by_module = grouped(snapshot.allocations, lambda allocation: allocation.place.module)
    by_role = grouped(snapshot.allocations, lambda allocation: allocation.role)
    return DeviceUse(
        device,
        snapshot.bytes,
        tuple(_line(line, allocations) for line, allocations in by_line.items()),
        tuple(
            ModuleUse(str(name), total(allocations))
            for name, allocations in by_module.items()
            if name
        ),
        tensors=tensors.largest(snapshot),
        parts={role.value: total(allocations) for role, allocations in by_role.items()},
    )


def _line(line: tuple[str, int], allocations: Sequence[Allocation]) -> Line:
    by_inner = grouped(allocations, lambda allocation: allocation.place.inner)
    inner = (line_of(at, total(group), _backward(group)) for at, group in by_inner.items() if at)
    return line_of(line, total(allocations), _backward(allocations), tuple(inner))


def _backward(allocations: Sequence[Allocation]) -> int:
    return total(allocation for allocation in allocations if allocation.event.is_backward)


def _traced_use(device: str, snapshot: PeakSnapshot) -> DeviceUse:
    """`use_at`, with what only a real trace has: the allocator's own peak, and a timeline."""
    if (device_log := snapshot.log.devices.get(device)) is None:
        return DeviceUse(device)
    start_ns, timeline = snapshot.log.start_ns, device_log.timeline
    return dataclasses.replace(
        use_at(device, snapshot),
        peak_bytes=device_log.peak,
        timeline=tuple((max(p.time_ns - start_ns, 0) / 1e9, p.level) for p in timeline.points),
        timeline_by_role=timeline.by_role(device_log.live.values()),
        baseline_bytes=device_log.baseline,
    )
