"""Shared by the tests. Trainables must not use any of it: workers cannot import this module."""

import gc
import os
import time

import numpy as np
import pytest

import closure_probe as cp
from closure_probe import routes
from closure_probe.capture.sizing.skeleton import FirstPass
from closure_probe.cluster.payloads import skeleton_of
from closure_probe.guards.decision import Enclose
from closure_probe.guards.examination import examine
from closure_probe.guards.session import SESSION
from closure_probe.settings import Settings
from closure_probe.transport.packer import pack, pack_skeleton

try:
    from ray import cloudpickle
except ImportError:
    import cloudpickle

MIB = 2**20

IS_MAPPED = """
def is_mapped(tensor):
    with open("/proc/self/maps") as maps:
        for span, permissions, _, _, inode, *_ in map(str.split, maps):
            start, end = (int(address, 16) for address in span.split("-"))
            if start <= tensor.data_ptr() < end:
                return inode != "0" and permissions.endswith("p")
    return False
"""
"""The source of a function that says whether a tensor lies in a private mapping of a file."""

exec(IS_MAPPED, _by_value := {"__name__": "__main__"})
is_mapped = _by_value["is_mapped"]
"""It travels by value, so trainables may use it."""


def numbers(mib):
    return np.arange(int(mib * MIB) // 8)


def measured(obj, *args, **kwargs):
    """Measure, and check what holds for every picklable object."""
    report = cp.measure(obj, *args, **kwargs)
    assert report.total_bytes == len(cloudpickle.dumps(obj))
    assert_adds_up(report)
    return report


def assert_adds_up(report):
    nodes = list(report.root.walk())
    for node in nodes:
        assert node.own_bytes >= 0
        assert node.bytes == node.own_bytes + sum(child.bytes for child in node.children)
    assert len({node.path for node in nodes}) == len(nodes)


def examined(obj, *, repair=False, leave=(), is_pickled_next=False):
    """The examination of a trainable under those settings."""
    settings = Settings(repair=repair, leave=tuple(leave))
    first_pass = FirstPass() if is_pickled_next else None
    return examine(obj, routes.TRAINABLE, settings, first_pass=first_pass)


def arrived(obj, *, repair=True, leave=()):
    """What a worker would get in place of `obj`, and the report on it."""
    examination = examined(obj, repair=repair, leave=leave, is_pickled_next=True)
    assert_adds_up(examination.report)
    skeleton = skeleton_of(obj, Enclose(Settings(), examination, routes.TRAINABLE))
    prelude, record = examination.plan.with_sources(None), examination.first_pass.record
    parcel = pack_skeleton(skeleton, record, named=examination.named, prelude=prelude)
    return parcel.open(), examination.report


def parcel_of(obj, *, pools_small=False):
    """`obj`, packed without being measured."""
    return pack(obj, pools_small=pools_small)


def culprits(report):
    return [node.path for node in report.culprits]


def found(report, code=None):
    """The findings as `(code, path)`, or the paths of those with one code."""
    if code:
        return [finding.path for finding in report.findings if finding.code == code]
    return [(finding.code, finding.path) for finding in report.findings]


def found_anywhere(report):
    """The findings that do not come from the device."""
    return [each for each in found(report) if each[0] != "cuda-tensor"]


def scores(trainable, **options):
    from ray import tune

    analysis = tune.run(trainable, verbose=0, **options)
    return [trial.last_result["score"] for trial in analysis.trials]


def stored_mib():
    """What lies in the object stores of all nodes, by their own count."""
    import ray
    from ray._private import internal_api

    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    return internal_api.get_memory_info_reply(state).store_stats.object_store_bytes_used / MIB


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def let_unneeded_payloads_go():
    """Wait until the library has freed each task's and actor's payload that it takes for unneeded.

    It looks at the payloads in order, so that is when it lets go of one that was submitted last.
    """
    import ray

    if SESSION.pending_calls:
        task = ray.remote(num_cpus=0)(lambda: 0)
        with cp.guard(0):
            ray.get(task.remote())
        last = SESSION.pending_calls[-1]
        del task
        assert eventually(lambda: gc.collect() is None or last not in SESSION.pending_calls)


def seeds(*, quick, slow):
    """The seeds for a generator's test. Those past the `quick` ones are slow, up to `SEEDS`."""
    count = int(os.getenv("SEEDS", slow))
    return [pytest.param(n, marks=[pytest.mark.slow] if n >= quick else []) for n in range(count)]
