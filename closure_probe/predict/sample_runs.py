"""One sample run for a prediction: build the step at a small size, and call it twice."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from closure_probe.capture.objects.authors import is_users_file
from closure_probe.capture.objects.describers.torch_objects import data_bytes, is_dense
from closure_probe.capture.objects.wrappers import file_of
from closure_probe.compat import torch_calls, torch_events
from closure_probe.compat.torch_events import MemoryRecord
from closure_probe.errors import ClosureProbeError, describe_error
from closure_probe.predict.growth import Run
from closure_probe.step import out_of_memory
from closure_probe.step.analysis.allocation_log import AllocationLog
from closure_probe.step.analysis.allocations import Allocation
from closure_probe.step.analysis.variable_scan import VariableScan, allocation_finder
from closure_probe.step.open_traces import recorded
from closure_probe.step.recording.places import Event, Place
from closure_probe.usage import Role

_BEFOREHAND = Place("(already in memory)", 0)
_WORTH_COLLECTING_BYTES = 2**26
MOST_SKIPPED_STEPS = 32


class SampleRun:
    def __init__(self, make_step: Callable[[Any], Any], size: Any) -> None:
        self.log = AllocationLog(keeps_history=True)
        self.second_error = ""
        """What the second call raised, for a step that can be called only once."""
        self._standing = self._run(make_step, size)
        if self.log.gaps:
            gaps = " ".join(self.log.gaps)
            raise ClosureProbeError(f"Memory cannot be predicted here. {gaps}")
        if any(
            device_log.peak > _WORTH_COLLECTING_BYTES for device_log in self.log.devices.values()
        ):
            gc.collect()  # a model in a cycle would otherwise stay beside the next

    def _run(self, make_step: Callable[[Any], Any], size: Any) -> list[Allocation]:
        with recorded(self.log, file_of(make_step)):
            step = make_step(size)
            if not callable(step):
                kind = type(step).__name__
                raise TypeError(f"make_step must return the step to run, not a {kind}.")
            with without_cudnn_search():
                with recorded(first := AllocationLog(), file_of(step)):
                    self._built = self._positions()
                    step()
                self._call_until_stepped(step)
                self.device, self._stepped = first.main_device, self._positions()
                self._call_again(step)
        self.log.gaps |= first.gaps
        return list(self._unrecorded(step))

    def _call_until_stepped(self, step: Callable[[], object]) -> None:
        """A `GradScaler` skips the optimizer, which so has no state, until its scale is low."""
        for _ in range(MOST_SKIPPED_STEPS):
            if not self.log.scaler_steps or self.log.optimizer_steps:
                return
            with recorded(AllocationLog()):  # its end brings the counts up to date
                step()

    def _call_again(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            if out_of_memory.is_out_of_memory(error):
                raise
            self.second_error = describe_error(error)

    def _positions(self) -> dict[str, int]:
        return {device: device_log.position for device, device_log in self.log.devices.items()}

    def _unrecorded(self, step: object) -> Iterator[Allocation]:
        """The tensors that `step` uses and that were not seen being made: older, or mapped."""
        scan = VariableScan([("step", step)], self.log.owners.values(), is_users_file)
        allocation_at = allocation_finder(
            b for a in self.log.devices.values() for b in a.live.values()
        )
        owned = [
            (t, role) for t, role in scan.roles if not allocation_at(torch_calls.address_of(t))
        ]
        # Weights go by their own bytes, since one file's mapping may be the storage of them all.
        for tensor, role in {t.data_ptr(): (t, role) for t, role in owned if is_dense(t)}.values():
            yield _standing_allocation(tensor, data_bytes(tensor), role)
        seen = {0, *(torch_calls.address_of(tensor) for tensor, _ in owned)}
        for tensor, _ in scan.tensors:
            if (address := torch_calls.address_of(tensor)) not in seen and not allocation_at(
                address
            ):
                seen.add(address)
                yield _standing_allocation(tensor, tensor.untyped_storage().nbytes(), Role.INPUTS)

    def on(self, device: str) -> Run:
        """This run's allocations on one device. What was built and has no role counts as inputs."""
        device_log, built = self.log.devices.get(device), self._built.get(device, 0)
        allocations = [
            allocation for allocation in self._standing if allocation.event.record.device == device
        ]
        allocations += device_log.allocations if device_log else ()
        for allocation in allocations:
            if allocation.born <= built < allocation.died and not allocation.known_role:
                allocation.known_role = Role.INPUTS
        return Run(allocations, built, self._stepped.get(device, 0), is_rounded=device != "cpu")


def _standing_allocation(tensor: Any, size: int, role: Role) -> Allocation:
    """An allocation for a tensor that was not seen being made. It is live throughout the run."""
    record = MemoryRecord(0, str(tensor.device), tensor.data_ptr(), size, 0, None, ())
    if is_dense(tensor):
        record.form = torch_events.form_of(tensor.shape, tensor.dtype, record)
    return Allocation(Event(0, record, _BEFOREHAND, False, _BEFOREHAND), size, 0, known_role=role)


@contextlib.contextmanager
def without_cudnn_search() -> Iterator[list[bool]]:
    """Keep `cudnn.benchmark` off: it tries plans in a workspace as large as the GPU allows.

    The list that this yields has the setting before the block, and each that the block asks for.
    """
    cudnn = sys.modules["torch"].backends.cudnn
    setting, wishes = vars(type(cudnn))["benchmark"], [cudnn.benchmark]
    cudnn.benchmark = False
    type(cudnn).benchmark = property(lambda _: False, lambda _, wish: wishes.append(wish))
    try:
        yield wishes
    finally:
        type(cudnn).benchmark = setting
        cudnn.benchmark = wishes[0]
