"""Shared pages stay right in every process that has them, while the object store reuses its own."""

import gc
import os
import sys

import numpy as np
import pytest
import ray
import ray_head
from helpers import eventually, let_unneeded_payloads_go, stored_mib
from ray import tune

import closure_probe as cp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares")

COUNT = 2_000_000


@pytest.fixture(scope="module")
def ray_address():
    with ray_head.started(store_bytes=80 * 10**6) as address:
        yield address


@pytest.fixture
def churn():
    """Makes the store spill what nobody holds, and write over its pages. It travels by value."""
    return lambda: len([ray.put(np.full(COUNT, 7.0)) for _ in range(8)])


@pytest.mark.parametrize("dropper", ["child", "parent"])
@pytest.mark.parametrize("route", ["actor", "parameter"])
def test_one_process_drops_the_data_and_the_other_reads_it(cluster, churn, route, dropper):
    data = {"ones": np.ones(COUNT)}

    def work(data):
        (wait, go), (answer, tell) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            if dropper == "child":
                data.clear()
                gc.collect()
            else:
                os.read(wait, 1)
                os.write(tell, b"%f" % data["ones"].sum())
            os._exit(0)
        if dropper == "child":
            os.waitpid(child, 0)
            churn()
            return float(data["ones"].sum())
        data.clear()
        gc.collect()
        churn()
        os.write(go, b".")
        return float(os.read(answer, 99))

    class Worker:
        def run(self):
            return work(data)

    with cp.guard(share=route == "parameter"):
        if route == "actor":
            actor = ray.remote(Worker).remote()
            total = ray.get(actor.run.remote())
        else:
            train = tune.with_parameters(lambda config, data: {"sum": work(data)}, data=data)
            total = tune.run(train, verbose=0).trials[0].last_result["sum"]
    assert total == COUNT


@pytest.mark.parametrize("route", ["trial", "actor"])
@pytest.mark.slow
def test_a_child_that_outlives_its_worker_keeps_the_pages_and_then_frees_them(
    cluster, churn, tmp_path, route
):
    ones = np.ones(COUNT)

    def train(config):
        import time

        if not os.fork():
            os.setsid()
            if not os.fork():  # Ray ends a worker's own children
                for _ in range(600):
                    if (tmp_path / "go").exists():
                        break
                    time.sleep(0.1)
                (tmp_path / "part").write_text(str(ones.sum()))
                (tmp_path / "part").rename(tmp_path / "sum")
            os._exit(0)
        os.wait()
        return {"pid": os.getpid()}

    class Worker:
        def run(self):
            return train({})

    with cp.guard():
        if route == "trial":
            worker = tune.run(train, verbose=0).trials[0].last_result["pid"]
        else:  # it ends by itself, with Python's usual clearing up
            actor = ray.remote(Worker).remote()
            worker = ray.get(actor.run.remote())["pid"]
            del actor
            gc.collect()
            let_unneeded_payloads_go()
    assert eventually(lambda: not os.path.exists(f"/proc/{worker}/fd/0"))
    churn()
    (tmp_path / "go").touch()
    assert eventually((tmp_path / "sum").exists)
    assert float((tmp_path / "sum").read_text()) == COUNT
    assert eventually(lambda: stored_mib() < 1)
