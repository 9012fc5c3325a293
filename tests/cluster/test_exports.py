"""Offloaded tasks and actors that others mention, hold handles to, or outlive."""

import gc
import os
import sys
import threading
import weakref

import pytest
import ray
import torch
from helpers import eventually, is_mapped, numbers, stored_mib

import closure_probe as cp
from closure_probe.guards.session import SESSION

pytestmark = pytest.mark.usefixtures("cluster")


def is_freed():
    return eventually(lambda: gc.collect() is None or stored_mib() < 1)


def test_a_worker_freezes_a_mentioned_task_at_its_own_first_call():
    data = numbers(11)
    inner = ray.remote(lambda: int(data[0]))

    @ray.remote
    def outer():
        data[0] = 5
        return ray.get(inner.remote())

    with cp.guard():
        assert ray.get(outer.remote()) == 5
        data[0] = 7
        assert ray.get(inner.remote()) == 5  # Ray keeps the first export


def test_a_function_that_is_passed_on_works_after_the_driver_drops_it():
    @ray.remote(num_cpus=0)
    class Caller:
        def __init__(self, task):
            self.task = task

        def call(self):
            return ray.get(self.task.options(runtime_env={"env_vars": {"NEW": "1"}}).remote())

    data = numbers(11)
    task = ray.remote(lambda: int(data[3]))
    with cp.guard():
        assert ray.get(task.remote()) == 3
        caller = Caller.remote(task)
    del task
    assert eventually(lambda: gc.collect() is None or stored_mib() < 12)  # the caller's own copy
    assert ray.get(caller.call.remote()) == 3
    ray.kill(caller)


def test_a_ticket_that_outlives_its_payload_fails_at_once_and_says_why():
    data = numbers(110)
    task = ray.remote(lambda: len(data))
    with cp.guard():
        ray.get(task.remote())
    key = task._function_descriptor.function_id.binary()
    del task
    assert is_freed()

    @ray.remote
    def load():
        worker = ray._private.worker.global_worker
        name = ray._private.function_manager.make_function_table_key
        row = name(b"RemoteFunction", worker.current_job_id, key)
        pickled = worker.function_actor_manager.fetch_registered_method(row).function
        ray.cloudpickle.loads(pickled)()

    with pytest.raises(RuntimeError, match="Submit the task itself again"):
        ray.get(load.remote(), timeout=30)


def make_server(mib, log):
    data = numbers(mib)

    class Tattler:
        def __reduce__(self):
            return eval, (f"open({str(log)!r}, 'a').write('loaded ')",)

    tattler = Tattler()

    @ray.remote(num_cpus=0)
    class Server:
        @ray.method(num_returns=2)
        def two(self, start, table=data, *, step=1):
            return int(table[start]), int(table[start + step]) * bool(tattler)

        def stream(self):
            yield 0
            yield 1

    return Server


def test_only_the_actor_loads_its_class_and_a_handle_works_anywhere(tmp_path):
    @ray.remote(num_cpus=0)
    class Client:
        async def use(self, server):
            with pytest.raises(TypeError, match="argument"):
                server.two.remote()
            first, second = server.two.remote(3, step=2)
            return [await first, await second, *[await ref async for ref in server.stream.remote()]]

    with cp.guard():
        server = make_server(20, tmp_path / "log").remote()
    client = Client.remote()
    assert ray.get(client.use.remote(server)) == [3, 5, 0, 1]
    assert (tmp_path / "log").read_text() == "loaded "
    ray.kill(server)
    assert is_freed()


FIRST_DRIVER = """
    import sys, warnings, numpy as np, ray, closure_probe as cp
    address, name, mib, waits = sys.argv[1:]
    ray.init(address, namespace="shared")
    data = np.arange(int(mib) * 2**17)
    helper = ray.remote(lambda: int(data[7]))

    @ray.remote(num_cpus=0)
    class Server:
        @ray.method(num_returns=2)
        def two(self):
            return int(data[1]), int(data[2]) if int(mib) > 100 else ray.get(helper.remote())

    with cp.guard():
        server = Server.options(name=name, lifetime="detached").remote()
        if waits:
            ray.get(server.__ray_ready__.remote())
        if int(mib) < 100:
            assert ray.get(helper.remote()) == 7
"""


def latest_job():
    return max(ray._private.state.jobs(), key=lambda job: job["StartTime"])


@pytest.mark.ray_from("2.60")  # 2.44 loses the node if such an actor's driver ends first
@pytest.mark.parametrize(("mib", "waits", "expected"), [(11, "", [1, 7]), (110, "yes", [1, 2])])
@pytest.mark.slow
def test_a_detached_actor_serves_the_next_driver(script, mib, waits, expected):
    script(FIRST_DRIVER, ray.get_runtime_context().gcs_address, f"server {mib}", mib, waits)
    assert eventually(lambda: latest_job()["IsDead"])
    server = ray.get_actor(f"server {mib}", namespace="shared")
    try:
        assert ray.get(server.two.remote(), timeout=60) == expected
    finally:
        ray.kill(server)


def test_an_offloaded_class_that_ray_accepts_may_later_restart_detached():
    data = numbers(11)

    @ray.remote(num_cpus=0)
    class Table:
        def get(self):
            return int(data[4])

        def die(self):
            os._exit(1)

    with cp.guard():
        attached = Table.remote()
    assert ray.get(attached.get.remote()) == 4
    ray.kill(attached)
    detached = Table.options(lifetime="detached", max_restarts=1).remote()
    try:
        ray.wait([detached.die.remote()])
        assert ray.get(detached.get.options(max_task_retries=-1).remote()) == 4
    finally:
        ray.kill(detached)
    assert is_freed()


def test_results_are_freed_while_several_threads_submit():
    tasks = [ray.remote(lambda data=numbers(11): data[: 2**18] + 1) for _ in range(3)]  # noqa: B008

    def submit():
        for task in tasks * 5:
            ray.get(task.remote())

    with cp.guard() as guard:
        threads = [threading.Thread(target=submit) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(guard.reports) == 3
    assert eventually(lambda: stored_mib() < 34)
    tasks.clear()
    assert is_freed()


def test_a_task_too_large_for_ray_stays_unfrozen_when_another_mentions_it():
    data = numbers(110)
    inner = ray.remote(lambda: int(data[0]))
    outer = ray.remote(lambda: ray.get(inner.remote()))
    with cp.guard():
        assert ray.get(outer.remote()) == 0
        data[0] = 7
        assert ray.get(inner.remote()) == 7


def test_getting_an_actor_that_exists_submits_no_class():
    def named(held):
        class Table:
            def size(self):
                return len(held)

        return ray.remote(Table).options(name="table", get_if_exists=True).remote()

    with cp.guard() as guard:
        first, second = named(numbers(11)), named(threading.Lock())
    assert (ray.get(second.size.remote()), len(guard.reports)) == (11 * 2**17, 1)
    ray.kill(first)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps copy-on-write")
def test_an_actors_tensor_is_shared_until_it_grows():
    tensor = torch.ones(2**22)

    @ray.remote
    class Buffer:
        def grow(self):
            return is_mapped(tensor), tensor.resize_(2**23)[: 2**22].sum().item(), is_mapped(tensor)

    with cp.guard():
        buffer = Buffer.remote()
    assert ray.get(buffer.grow.remote()) == (True, 2**22, False)


def test_a_payload_does_not_keep_the_drivers_objects_alive():
    def task_on(model):
        return ray.remote(lambda: model.in_features)

    net = torch.nn.Linear(4, 4)
    with cp.guard(0):
        task = task_on(net)
        assert ray.get(task.remote()) == 4
    payload, alive = SESSION.pending_calls[-1].payload, weakref.ref(net)
    del net, task
    gc.collect()
    assert alive() is None, f"{payload} keeps it"
