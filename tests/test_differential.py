"""Random small programs do the same on plain Ray and inside `guard(0)`.

A seed gives a list of steps. Each step is a method of `Program`, with a few numbers that choose
among the things made so far. So one list of steps can be run both ways.
"""

import concurrent.futures
import gc
import os
import random
import uuid

import numpy as np
import pytest
import ray
from helpers import eventually, let_unneeded_payloads_go, seeds

import closure_probe as cp

STEPS = {  # with their weights
    "define_task": 5,
    "define_actor": 1,
    "put": 1,
    "mutate": 4,
    "submit": 3,
    "nest": 4,
    "leave_pending": 2,
    "submit_from_two_threads": 2,
    "misuse": 1,
    "pass_function": 2,
    "start": 1,
    "call": 2,
    "pass_handle": 2,
    "crash": 0.3,
    "kill": 0.5,
    "drop": 2,
    "idle": 0.5,
}


def make_task(data, inner, ref, handle):
    def task(nests=False, fails=False):
        data[1] = data[0] + 100  # the same at each call, so which worker runs it does not show
        if fails:
            raise KeyError(int(data[0]))
        seen = [int(data[0]), int(data[2])]
        if nests:
            seen += [inner and ray.get(inner.remote(True)), ref and int(ray.get(ref)[0])]
            seen += [handle and ray.get(handle.bump.remote())]
        return seen

    return ray.remote(num_cpus=0)(task)


def make_actor(data):
    class Counter:
        @ray.method(num_returns=2)
        def pair(self):
            return int(data[0]), int(data[3])

        def bump(self):
            data[3] += 1
            return int(data[3])

        def crash(self):
            os._exit(1)

    Counter.__name__ = f"Counter{uuid.uuid4().hex}"  # Ray mixes up the methods of namesakes
    return ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Counter)


class Program:
    def __init__(self):
        self.arrays = [np.full(2**16, n) for n in range(3)]
        self.tasks, self.classes, self.handles, self.refs = [], [], [], []
        self.pending, self.started = [], []
        self.call_it = ray.remote(num_cpus=0)(lambda task: ray.get(task.remote()))
        self.use_it = ray.remote(num_cpus=0)(lambda handle: ray.get(handle.pair.remote()))

    def run(self, steps):
        """What each step gave or raised, and then what the pending tasks gave."""
        seen = [(name, outcome(getattr(self, name), *numbers)) for name, numbers in steps]
        seen.append(outcome(ray.get, self.pending))
        for handle in self.started:
            ray.kill(handle)
        return seen

    def define_task(self, a, b, c):
        others = (self.tasks, b), (self.refs, c), (self.handles, b + c)
        captured = [pick(things, n) if things and n % 3 else None for things, n in others]
        self.tasks.append(make_task(pick(self.arrays, a), *captured))

    def define_actor(self, a, b, c):
        self.classes.append(make_actor(pick(self.arrays, a)))

    def put(self, a, b, c):
        self.refs.append(ray.put(pick(self.arrays, a)))

    def mutate(self, a, b, c):
        pick(self.arrays, a)[::2] += b

    def submit(self, a, b, c):
        return ray.get(pick(self.tasks, a).options(max_retries=b % 2).remote())

    def nest(self, a, b, c):
        return ray.get(pick(self.tasks, a).remote(nests=True))

    def leave_pending(self, a, b, c):
        self.pending.append(pick(self.tasks, a).remote())

    def submit_from_two_threads(self, a, b, c):
        tasks = [pick(self.tasks, n) for n in (a, a + b % 2)]
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda task: ray.get(task.remote()), tasks))

    def misuse(self, a, b, c):
        return ray.get(pick(self.tasks, a).remote(**{"fails" if b % 2 else "unknown": True}))

    def pass_function(self, a, b, c):
        return ray.get(self.call_it.remote(pick(self.tasks, a)))

    def start(self, a, b, c):
        self.handles.append(pick(self.classes, a).remote())
        self.started.append(self.handles[-1])

    def call(self, a, b, c):
        return ray.get(pick(self.handles, a).bump.remote())

    def pass_handle(self, a, b, c):
        return ray.get(self.use_it.remote(pick(self.handles, a)))

    def crash(self, a, b, c):
        handle = pick(self.handles, a)
        ray.wait([handle.crash.options(max_task_retries=0).remote()])
        return ray.get(handle.bump.remote())

    def kill(self, a, b, c):
        handle = pick(self.handles, a)
        ray.kill(handle)
        return eventually(lambda: type(outcome(ray.get, handle.bump.remote())) is str)

    def drop(self, a, b, c):
        things = (self.tasks, self.tasks, self.classes, self.refs)[b % 4]
        things.remove(pick(things, a))
        gc.collect()

    def idle(self, a, b, c):
        let_unneeded_payloads_go()


def pick(things, number):
    return things[number % len(things)]  # with nothing to pick, the step raises both ways


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        while isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        return type(error).__name__


def steps_from(seed, count=40):
    choose = random.Random(seed)
    names = ["define_task", "define_actor", "start"]
    names += choose.choices(list(STEPS), list(STEPS.values()), k=count)
    return [(name, [choose.randrange(1, 100) for _ in range(3)]) for name in names]


def held_objects():
    """What this process keeps in the store. Its total would also show workers' pins come and go."""
    gc.collect()
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    return {name for name, count in counts.items() if count["local"]}


def run_and_list_leftovers(steps):
    before = held_objects()
    return Program().run(steps), lambda: held_objects() - before


@pytest.mark.parametrize("seed", seeds(quick=0, slow=6))
def test_a_guard_changes_no_result_and_leaves_no_more_in_the_store(cluster, seed):
    expected, leftovers = run_and_list_leftovers(steps_from(seed))
    allowed = len(leftovers())
    with cp.guard(0) as guard:
        actual, leftovers = run_and_list_leftovers(steps_from(seed))
    assert actual == expected
    assert guard.reports
    assert eventually(lambda: len(leftovers()) <= allowed), (leftovers(), allowed)
