"""Users' pickling code runs as often as on plain Ray, and in the same order, on every route."""

import collections
import contextlib
import copyreg
import itertools
import pickle
import socket
import threading
import uuid
import warnings

import numpy as np
import pytest
import ray
from helpers import cloudpickle, numbers
from ray import tune

import closure_probe as cp

pytestmark = pytest.mark.usefixtures("cluster")

GUARDS = {
    "within the budget": lambda: cp.guard(),
    "offloaded": lambda: cp.guard(0),
    "warn": lambda: cp.guard(0, "warn"),
    "repair": lambda: cp.guard(repair=True),
    "share": lambda: cp.guard("100kB", share=True),
}
QUICKEST = ("within the budget", "offloaded")


def samplers(log):
    """Objects that pickle in each way that a class can, and draw a seed each time that they do.

    The seed is the length of the file `log`, which gains a letter. So copies count too.
    """
    driver = str(log)

    def draw(letter):
        with open(driver, "a") as file:
            file.write(letter)
            return file.tell()

    class ByState:
        def __init__(self):
            self.rows, self.lock, self.seeds = (n for n in range(3)), threading.Lock(), []

        def __getstate__(self):
            state = self.__dict__  # the usual slip: no copy
            state.pop("lock", None)
            return {"rows": list(self.rows), "seeds": [*self.seeds, draw("s")]}

        def __repr__(self):
            return repr(vars(self))

    class ByReduce:
        def __reduce__(self):
            return int, (draw("r"),)

    class ByItems(dict):
        def items(self):
            return [("seed", draw("i"))]

    class ByArguments(int):
        def __getnewargs__(self):
            return (draw("a"),)

    rows = [{"n": n} for n in range(2000)]
    rows[1234] = ByReduce()  # where a sample would not look
    return [ByState(), rows, ByItems(), numbers(1), ByArguments(), [ByState(), ByReduce()]]


def seen_in(held):
    return repr([held[0], held[1][1234], held[2], int(held[4]), held[5]])


def by_value(function):
    return type(function)(function.__code__, {"__name__": "__main__"})


def task(held, see, folder):
    return ray.get(ray.remote(lambda: see(held)).remote())


def actor(held, see, folder):
    cls = type(f"Holder{uuid.uuid4().hex}", (), {"see": lambda self: see(held)})
    handle = ray.remote(cls).remote()
    return ray.get(handle.see.remote())


def arguments(held, see, folder):
    look = ray.remote(lambda first, second: see(first) + repr(second["inner"]))
    return [ray.get(look.remote(held, {"inner": held[0]})) for _ in range(5)]


def run(trainable, folder, **options):
    analysis = tune.run(trainable, verbose=0, storage_path=str(folder), **options)
    return analysis.trials[0].last_result["seen"]


def trainable(held, see, folder):
    return run(lambda config: {"seen": see(held)}, folder)


def trainable_class(held, see, folder):
    class Trainable(tune.Trainable):
        def step(self):
            return {"seen": see(held), "done": True}

    return run(Trainable, folder)


def with_resources(held, see, folder):
    def resources(config):
        return {"cpu": min(len(held), 1)}

    return run(tune.with_resources(lambda config: {"seen": see(held)}, resources), folder)


def tuner(held, see, folder):
    where = tune.RunConfig(storage_path=str(folder), verbose=0)
    results = tune.Tuner(lambda config: {"seen": see(held)}, run_config=where).fit()
    return results[0].metrics["seen"]


def registered(held, see, folder):
    tune.register_trainable(name := uuid.uuid4().hex, lambda config: {"seen": see(held)})
    return run(name, folder)


def parameter(held, see, folder):
    return run(tune.with_parameters(lambda config, held: {"seen": see(held)}, held=held), folder)


def config_value(held, see, folder):
    return run(lambda config: {"seen": repr(config["x"])}, folder, config={"x": held[4]})


def environment(held, see, folder):
    from ray.tune import registry

    tune.register_env("env", lambda config: see(held))
    return registry._global_registry.get(registry.ENV_CREATOR, "env")({})


def data(held, see, folder):
    import ray.data

    mapped = ray.data.range(1).map(lambda row: {"seen": see(held)})
    return [mapped.take_all() for _ in range(2)]


def data_result(held, see, folder):
    import ray.data

    make = type(held[0])
    return repr(ray.data.range(1).map(lambda row: {"made": make()}).take_all())


def training_loop(held, see, folder):
    from ray.train import RunConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop():
        (folder / "seen").write_text(see(held))

    DataParallelTrainer(loop, run_config=RunConfig(storage_path=str(folder))).fit()
    return (folder / "seen").read_text()


def deployment(held, see, folder):
    serve = pytest.importorskip("ray.serve")
    model = serve.deployment(type("Model", (), {"__init__": lambda self, held: None}))
    pickled = model.bind(held)._bound_deployment._replica_config.serialized_init_args
    return see(cloudpickle.loads(pickled)[0])


QUICK = [task, actor, arguments, environment, deployment]
OTHERS = [trainable, trainable_class, with_resources, tuner, registered, parameter, config_value]
RECENT = [data, data_result, training_loop]


def outcome(route, folder):
    folder.mkdir()
    (log := folder / "log").touch()
    return route(samplers(log), by_value(seen_in), folder), log.read_text()


@pytest.fixture(scope="module")
def on_plain_ray(tmp_path_factory):
    known = {}

    def outcome_of(route):
        if route not in known:
            known[route] = outcome(route, tmp_path_factory.mktemp("plain") / "run")
        return known[route]

    return outcome_of


def cases():
    for route, guard in itertools.product([*QUICK, *OTHERS, *RECENT], GUARDS):
        is_quick = route in QUICK or (route is trainable and guard in QUICKEST)
        marks = [] if is_quick else [pytest.mark.slow]
        marks += [pytest.mark.ray_from("2.50")] if route in RECENT else []
        marks += [pytest.mark.ray_from("2.43")] if route is deployment else []  # for its oracle
        yield pytest.param(route, guard, marks=marks, id=f"{route.__name__}-{guard}")


@pytest.mark.filterwarnings("ignore::closure_probe.ClosureSizeWarning")
@pytest.mark.parametrize(("route", "guard"), list(cases()))
def test_a_guard_adds_no_reduction(on_plain_ray, tmp_path, route, guard):
    expected = on_plain_ray(route)
    with GUARDS[guard]():
        assert outcome(route, tmp_path / "run") == expected
    assert expected[1]


def test_a_reducer_that_changes_what_is_pickled_already_is_not_seen_to():
    def program():
        class Sampler:
            drawn = [0]

            def __getstate__(self):
                self.drawn[0] += 1
                return {"seed": self.drawn[0]}

        held = [Sampler(), Sampler(), numbers(1)]
        return ray.get(ray.remote(lambda: (held[1].seed, held[1].drawn)).remote())

    assert program() == (2, [1])
    for make_guard in GUARDS.values():
        with make_guard(), warnings.catch_warnings():
            warnings.simplefilter("ignore", cp.ClosureSizeWarning)
            assert program() == (2, [1])


@pytest.mark.parametrize("register", ["copyreg", "ray"])
@pytest.mark.parametrize("cls", [collections.UserList, np.ndarray], ids=["a class", "an array"])
def test_a_registered_reducer_runs_once(register, cls):
    calls, held = [], collections.UserList([1]) if cls is collections.UserList else numbers(1)
    with contextlib.ExitStack() as undo, cp.guard(0):
        if register == "ray":
            ray.util.register_serializer(
                cls, serializer=lambda obj: calls.append(1) or len(calls), deserializer=int
            )
            undo.callback(ray.util.deregister_serializer, cls)
        else:
            copyreg.pickle(cls, lambda obj: (int, (calls.append(1) or len(calls),)))
            undo.callback(copyreg.dispatch_table.pop, cls)
        assert ray.get(ray.remote(lambda: held).remote()) == len(calls) == 1


@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["plain", "repaired"])
def test_portable_and_measure_reduce_once_for_each_pickle(tmp_path, extra):
    held = samplers(log := tmp_path / "log")
    wrapped = cp.portable([held, extra])
    for count in (1, 2):
        pickle.dumps(wrapped)
        assert log.read_text() == "sriasr" * count
    with socket.socket() as link:
        held.append(link)  # so it has to be measured again
        pickle.dumps(wrapped)
    assert log.read_text() == "sriasr" * 3
    cp.measure(held, memory=True)
    assert sorted(log.read_text()) == sorted("sriasr" * 4)


def test_what_was_not_run_is_named_as_not_measured(tmp_path, caplog):
    space = {"sampler": samplers(log := tmp_path / "log")[0]}
    with cp.guard(0, "raise") as guard, pytest.raises(cp.ClosureTooLargeError):
        tune.run(lambda config: None, config=space)
    assert not log.exists()
    assert "Not measured: param_space['sampler']" in guard.reports[0].notes[-1]
    assert "Not measured" in caplog.text


def test_a_repeated_argument_with_code_of_its_own_is_still_found():
    class Table:
        calls = 0

        def __getstate__(self):
            self.calls += 1
            return {"rows": np.zeros(2**18)}

    table, look = Table(), ray.remote(lambda table: len(table.rows))
    with cp.guard() as guard:
        ray.get([look.remote(table) for _ in range(5)])
    assert table.calls == 5
    assert [finding.code for finding in guard.reports[1].findings] == ["repeated-argument"]


def test_rays_pickler_is_left_as_it_was(tmp_path):
    before = cloudpickle.Pickler.reducer_override
    with cp.guard():
        outcome(task, tmp_path / "task"), outcome(arguments, tmp_path / "arguments")
        assert cloudpickle.Pickler.reducer_override is before
