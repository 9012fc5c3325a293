"""A worker that does random things with what it captured sees the same with and without a guard.

`SEEDS=2000` sets how many programs run. The store is small, so that they can fill it.
"""

import gc
import random
import sys
import time
import uuid
import warnings

import pytest
import ray
import ray_head
import worker_programs as programs
from helpers import seeds
from ray import tune

import closure_probe as cp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the programs fork")

SETTINGS = [{"budget": 0}, {"budget": 0}, {}, {"budget": 0, "share": True}, {"share": True}]
SETTINGS += [{"budget": 0, "repair": True}, {"repair": True}]


@pytest.fixture(scope="module")
def ray_address():
    with ray_head.started(store_bytes=80 * 10**6) as address:
        yield address


@pytest.fixture(scope="module", autouse=True)
def by_value():
    ray.cloudpickle.register_pickle_by_value(programs)
    yield
    ray.cloudpickle.unregister_pickle_by_value(programs)


def as_task(items, steps, folder):
    return ray.get(ray.remote(lambda: programs.run(items, steps)).remote())


def as_actor(items, steps, folder):
    members = {"run": lambda self: programs.run(items, steps)}
    actor = ray.remote(type(f"Runner{uuid.uuid4().hex}", (), members)).remote()
    try:
        return ray.get(actor.run.remote())
    finally:
        ray.kill(actor)


def as_trial(items, steps, folder):
    return seen_by(lambda config: {"seen": programs.run(items, steps)}, folder)


def as_parameter(items, steps, folder):
    def train(config, items):
        return {"seen": programs.run(items, steps)}

    return seen_by(tune.with_parameters(train, items=items), folder)


def seen_by(trainable, folder):
    return tune.run(trainable, verbose=0, storage_path=str(folder)).trials[0].last_result["seen"]


ROUTES = {as_task: 10, as_actor: 6, as_trial: 2.5, as_parameter: 1}


def weighted(choose, weights, count):
    return choose.choices(list(weights), list(weights.values()), k=count)


def outcome(seed, folder):
    """What the worker of one program sees, and what is left of its handles after the run."""
    choose = random.Random(seed)
    [route] = weighted(choose, ROUTES, 1)
    kinds, verbs = programs.WITHOUT_TORCH, programs.VERBS
    if route is as_parameter:  # plain Ray shares arrays there, read-only and unsafely in a fork
        kinds, verbs = programs.ONLY_TORCH, verbs | programs.TORCH_VERBS
    elif choose.random() < 0.6:
        kinds, verbs = kinds | programs.ONLY_TORCH, verbs | programs.TORCH_VERBS
    items = [make(choose) for make in weighted(choose, kinds, choose.randint(1, 3))]
    if verbs is not programs.VERBS:
        items.append(programs.tensor(choose))
    steps = [(v, choose.randrange(99), choose.randrange(9)) for v in weighted(choose, verbs, 5)]
    names = [item[1] for item in items if type(item) is tuple]
    refs = [item.hex().encode() for item in items if type(item) is ray.ObjectRef]

    seen = route(items, steps, folder)
    del items
    if names or refs:
        gc.collect()
        time.sleep(0.5)  # Ray ends an actor some time after its last handle has gone
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    return seen, [ref in counts for ref in refs], [programs.outcome(use, name) for name in names]


def use(name):
    actor = ray.get_actor(name)
    count = ray.get(actor.add.remote())
    ray.kill(actor)
    return count


@pytest.mark.parametrize("seed", seeds(quick=0, slow=10))
def test_a_worker_sees_what_it_would_on_plain_ray(cluster, tmp_path, seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        expected = outcome(seed, tmp_path)
        warnings.simplefilter("error", cp.ClosureSizeWarning)  # stepping aside would prove nothing
        with cp.guard(**SETTINGS[seed % len(SETTINGS)]):
            assert outcome(seed, tmp_path) == expected
