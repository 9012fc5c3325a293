"""Tasks and actors."""

import asyncio
import gc
import os
import threading
import time

import pytest
import ray
from helpers import eventually, let_unneeded_payloads_go, numbers, stored_mib

import closure_probe as cp

pytestmark = pytest.mark.usefixtures("cluster")


def is_freed():
    return eventually(lambda: gc.collect() is None or stored_mib() < 1)


def make_task(mib, **options):
    data = numbers(mib)

    def task(index, gate=None):
        data[0] += 1
        return int(data[index])

    return ray.remote(**options)(task) if options else ray.remote(task)


def make_actor(mib):
    data = numbers(mib)

    @ray.remote
    class Table:
        def get(self, index):
            data[index] += 1
            return int(data[index])

        def die(self):
            os._exit(1)

        @ray.method(num_returns=2)
        def pair(self):
            return 1, 2

    return Table


def test_a_task_and_an_actor_of_110_mib_run_inside_and_after_the_guard():
    task, table = make_task(110), make_actor(110)
    with pytest.raises(ValueError, match="too large"):
        make_task(110).remote(0)
    with cp.guard() as guard:
        assert ray.get([task.remote(5), task.options(num_cpus=0.5).remote(index=6)]) == [5, 6]
        first = table.remote()
        assert ray.get([first.get.remote(1), first.get.remote(1), *first.pair.remote()]) == [
            2,
            3,
            1,
            2,
        ]
    assert ray.get(task.options(runtime_env={"env_vars": {"NEW": "worker"}}).remote(7)) == 7
    second = table.remote()
    assert ray.get(second.get.remote(1)) == 2
    assert [(r.subject, r.name, r.culprits[0].path) for r in guard.reports] == [
        ("task", "task", "data"),
        ("actor", "Table", "Table.get:data"),
    ]
    del task, table, first, second
    assert is_freed()


def test_a_worker_keeps_a_tasks_state_as_on_plain_ray():
    def counts(budget):
        with cp.guard(budget):
            task = make_task(1)
            options = {"runtime_env": {"env_vars": {"BUDGET": str(budget)}}, "num_cpus": 2}
            return [ray.get(task.options(**options).remote(0)) for _ in range(3)]

    assert counts(0) == counts("10MB") == [1, 2, 3]


def test_the_payload_outlives_the_function_while_a_task_is_pending(tmp_path):
    @ray.remote(num_cpus=0)
    def gate():
        while not (tmp_path / "open").exists():
            time.sleep(0.05)

    with cp.guard():
        pending = make_task(20).remote(3, gate.remote())
    gc.collect()
    let_unneeded_payloads_go()
    assert stored_mib() > 19
    (tmp_path / "open").touch()
    assert ray.get(pending) == 3
    assert is_freed()


def test_an_actor_restarts_after_its_class_is_gone():
    with cp.guard():
        actor = make_actor(20).options(max_restarts=1, max_task_retries=1).remote()
    assert ray.get(actor.get.remote(1)) == 2
    gc.collect()
    let_unneeded_payloads_go()
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.die.options(max_task_retries=0).remote())
    assert ray.get(actor.get.options(max_task_retries=-1).remote(1)) == 2
    del actor
    assert is_freed()


def test_generators_and_async_actors():
    data = numbers(20)

    @ray.remote
    def stream():
        yield from (int(number) for number in data[:3])

    @ray.remote
    class Meeting:
        def __init__(self):
            self.event = asyncio.Event()

        async def wait(self):
            await self.event.wait()
            return int(data[4])

        @cp.probe
        async def arrive(self):
            self.event.set()
            yield "here"

    with cp.guard():
        assert ray.get(list(stream.remote())) == [0, 1, 2]
        meeting = Meeting.remote()
    waiting = meeting.wait.remote()
    assert ray.get([*meeting.arrive.remote(), waiting]) == ["here", 4]


def test_a_detached_actor_that_could_restart_is_never_offloaded():
    options = {"lifetime": "detached", "max_restarts": 1}
    with cp.guard():
        large = make_actor(110)
        with pytest.raises(cp.ClosureTooLargeError, match="detached actor"):
            large.options(**options).remote()
        with pytest.warns(cp.ClosureSizeWarning, match="detached actor"):
            small = make_actor(11).options(**options).remote()
        attached = large.remote()
    assert ray.get([small.get.remote(0), attached.get.remote(0)]) == [1, 1]
    ray.kill(small)
    with pytest.raises(cp.ClosureTooLargeError, match="detached actor"):
        large.options(**options).remote()


@pytest.mark.parametrize("order", ["probe outside", "probe inside"])
@pytest.mark.parametrize("kind", ["task", "actor"])
def test_probe_stacks_with_remote_in_either_order(order, kind):
    data = numbers(2)

    def decorated(**settings):
        class Table:
            def get(self):
                return len(data)

        code = Table if kind == "actor" else lambda: len(data)
        probe = cp.probe(budget="1MB", **settings)
        return probe(ray.remote(code)) if order == "probe outside" else ray.remote(probe(code))

    with pytest.raises(cp.ClosureTooLargeError, match=f"The {kind} is too large"):
        decorated(on_oversize="raise").remote()
    submitted = decorated().remote()
    assert ray.get(submitted.get.remote() if kind == "actor" else submitted) == len(data)


def test_raising_leaves_the_function_usable_and_unpicklable_is_named():
    task, lock = make_task(20), threading.Lock()
    with cp.guard(on_oversize="raise"), pytest.raises(cp.ClosureTooLargeError):
        task.remote(1)
    with cp.guard():
        assert ray.get(task.remote(1)) == 1
        with pytest.raises(cp.UnpicklableCaptureError, match="pickle lock"):
            ray.remote(lambda: lock).remote()


def test_several_threads_submit_one_function_at_once():
    task, refs = make_task(110), []
    with cp.guard() as guard:
        threads = [threading.Thread(target=lambda: refs.append(task.remote(1))) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (ray.get(refs), len(guard.reports)) == ([1] * 4, 1)


def test_nested_and_recursive_tasks():
    inner, table, data = make_task(110), make_actor(110), numbers(110)

    @ray.remote
    def outer(depth):
        if depth:
            return ray.get(outer.remote(depth - 1)) + int(data[1])
        actor = table.remote()
        return sum(ray.get([inner.remote(10), actor.get.remote(99)]))

    with cp.guard():
        assert ray.get(outer.remote(1)) == 111


@pytest.mark.long
def test_a_function_is_offloaded_again_on_a_new_cluster(script):
    script("""
        import numpy as np, closure_probe as cp
        data = np.ones(110 * 2**17)

        with cp.guard():
            import ray
            task = ray.remote(lambda: data.sum())
            for _ in range(2):
                ray.init(num_cpus=1, include_dashboard=False)
                assert ray.get(task.remote()) == len(data)
                ray.shutdown()
    """)


@pytest.mark.slow
def test_shutdown_waits_for_the_thread_that_frees_payloads(script, running_ray):
    """If that thread called Ray while it shuts down, Ray would end the process."""
    script("""
        import threading, time, ray, closure_probe as cp
        from closure_probe.cluster.payloads import PendingCalls

        has_begun, was_connected = threading.Event(), []

        def slow_review(calls):
            has_begun.set()
            time.sleep(2)
            was_connected.append(ray.is_initialized())
            return True

        PendingCalls.review = slow_review
        ray.init()
        with cp.guard(0):
            ray.remote(lambda: 1).remote()
        assert has_begun.wait(60)
        ray.shutdown()
        assert was_connected == [True]
    """)
