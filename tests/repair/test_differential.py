"""A repaired program sees in a worker what it sees on the driver, or is told what differs.

Set `SEEDS=2000` to run more programs among the slow tests.
"""

import pickle
import random
import types

import pytest
import ray
from helpers import seeds
from ray import tune

import closure_probe as cp

from .programs import program_from

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDED = ("training", "weight")
"""TorchScript optimises a function once it has run, which changes the last bits of its results."""

TRAINING = ("loss", "loader", "model")
NOTED_AS = {"training": TRAINING, "weight": TRAINING, "calls": ("model",)}
"""Whose notes may explain a difference in what a probe sees. By default they are its own part's."""


def as_task(run, parts):
    return ray.get(ray.remote(lambda: run(parts)).remote())


def offloaded(run, parts):
    with cp.guard(0, repair=True):
        return as_task(run, parts)


def in_nested_task(run, parts):
    def outer():
        return ray.get(ray.remote(num_cpus=0)(lambda: run(parts)).remote())

    return ray.get(ray.remote(outer).remote())


def after_two_checkpoints(run, parts):
    def restored(parts):
        return pickle.loads(ray.cloudpickle.dumps(parts))

    return ray.get(ray.remote(lambda: run(restored(restored(parts)))).remote())


def as_actor(run, parts):
    class Learner:
        def learn(self):
            return run(parts)

    return ray.get(ray.remote(Learner).remote().learn.remote())


def result_of(trainable, **options):
    (trial,) = tune.run(trainable, verbose=0, **options).trials
    return pickle.loads(bytes.fromhex(trial.last_result["seen"]))


def as_config(run, parts):
    def train(config):
        return {"seen": pickle.dumps(run(config)).hex()}

    # Tune deep-copies a config but not its closures, so plain Ray would not tie those to the rest.
    heavy = types.SimpleNamespace(data=bytes(10**6), parts=list(parts.values()))
    return result_of(train, config={**parts, "heavy": heavy})


def as_parameter(run, parts):
    def train(config, parts):
        return {"seen": pickle.dumps(run(parts)).hex()}

    return result_of(tune.with_parameters(train, parts=parts))


def as_map_function(run, parts):
    import ray.data

    [row] = ray.data.range(1).map(lambda row: {"seen": pickle.dumps(run(parts)).hex()}).take_all()
    return pickle.loads(bytes.fromhex(row["seen"]))


QUICK = [as_task, offloaded, in_nested_task, after_two_checkpoints]
ROUTES = [*QUICK, as_config, as_actor, as_parameter, as_map_function]


def route_for(seed):
    """The other routes start a process, and so get one program in twenty."""
    return random.Random(seed).choices(ROUTES, [19] * 4 + [2, 0.5, 0.5, 1])[0]


def check(seed, route):
    with program_from(seed) as program:
        run = program.runner()
        with cp.guard(repair=True) as guard:
            there = route(
                run, program.parts
            )  # first, so that the driver starts from the same state
        here = run(program.parts)
    notes = " ".join(note for report in guard.reports for note in report.notes)
    assert not [seen for seen in here.values() if "Error: " in str(seen)]
    for name, seen in there.items():
        if "closure_probe left it behind" in str(seen):
            assert name in program.may_be_left, seen
            assert any(f"['{each}']" in seen for each in program.may_be_left)
        elif seen != (pytest.approx(here[name], 1e-4, 1e-6) if name in ROUNDED else here[name]):
            paths = [f"['{each}']" for each in NOTED_AS.get(name, [name])] + [f"backends.{name}"]
            assert any(path in notes for path in paths), (name, here[name], seen, notes)


@pytest.mark.parametrize("seed", seeds(quick=12, slow=24))
def test_a_random_program(cluster, seed):
    check(seed, route_for(seed))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES[len(QUICK) :])
@pytest.mark.parametrize("seed", range(3))
def test_each_route_that_starts_a_process(cluster, seed, route):
    check(seed, route)
