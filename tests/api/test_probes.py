"""`probe`, with no guard around it."""

import asyncio
import functools
import inspect
import threading

import pytest
from helpers import cloudpickle, numbers, scores
from ray import tune
from ray.tune import Experiment

import closure_probe as cp

strict = cp.probe(budget="1MB", on_oversize="raise")


def test_called_directly_it_is_unchanged():
    @cp.probe
    def train(config, *, rate=2):
        """Train."""
        return config * rate

    @cp.probe(budget=0)
    def steps(config):
        yield (yield config)

    @cp.probe
    async def later(config):
        return config

    assert (train(2, rate=3), train.__name__, train.__doc__) == (6, "train", "Train.")
    assert str(inspect.signature(train)) == "(config, *, rate=2)"
    assert inspect.isgeneratorfunction(steps)
    generator = steps(1)
    assert (next(generator), generator.send(5)) == (1, 5)
    assert asyncio.run(later(3)) == 3


class Model:
    def __init__(self):
        self.data = numbers(2)

    def train(self, config):
        return self.data

    __call__ = train


def probed_method():
    class Probed(Model):
        @strict
        def train(self, config):
            return self.data

    return Probed().train


def probed_static_method():
    data = numbers(2)

    class Probed:
        @strict
        @staticmethod
        def train(config):
            return data

    return Probed().train


def trainable_class(**members):
    return type("Search", (tune.Trainable,), {"data": numbers(2), **members})


SUBMISSIONS = {
    "bound method": lambda: strict(Model().train),
    "callable object": lambda: strict(Model()),
    "partial": lambda: strict(functools.partial(Model.train, Model())),
    "decorated method": probed_method,
    "static method": probed_static_method,
    "decorated __call__": lambda: type("M", (Model,), {"__call__": strict(Model.train)})(),
    "method of a probed class": lambda: strict(type("M", (Model,), {}))().train,
    "inside a partial": lambda: functools.partial(strict(Model().train)),
    "inside with_parameters": lambda: tune.with_parameters(strict(Model().train)),
    "outside with_parameters": lambda: strict(tune.with_parameters(Model().train)),
    "inside with_resources": lambda: tune.with_resources(probed_method(), {"cpu": 1}),
    "class": lambda: strict(trainable_class()),
    "subclass": lambda: type("Sub", (strict(trainable_class()),), {}),
    "wrapped class": lambda: tune.with_resources(strict(trainable_class()), {"cpu": 1}),
    "step method": lambda: trainable_class(step=strict(lambda self: {})),
    "step method from a module": lambda: trainable_class(step=strict(Model.train)),
}


@pytest.mark.parametrize("make", SUBMISSIONS.values(), ids=SUBMISSIONS)
def test_wherever_it_stands_it_is_found(cluster, make):
    with pytest.raises(cp.ClosureTooLargeError, match="data"):
        tune.run(make())


def test_it_survives_registration_and_other_trainables_are_left_alone(cluster):
    data = numbers(11)

    def train(config):
        return {"score": len(data)}

    tune.register_trainable("probed", strict(train))
    with pytest.raises(cp.ClosureTooLargeError):
        tune.run("probed")
    [trial] = tune.run(train, verbose=0).trials
    assert len(cloudpickle.dumps(trial.get_trainable_cls())) > data.nbytes


@pytest.mark.ray_from("2.43")
def test_it_sees_the_state_at_submission_and_keeps_resources(cluster):
    held = []

    def train(config):
        cpus = tune.get_context().get_trial_resources().required_resources["CPU"]
        yield {"score": (len(held[0]), cpus)}

    probed = cp.probe(tune.with_resources(train, {"cpu": 2}))
    held.append(numbers(110))
    assert scores(probed, num_samples=2) == [(len(held[0]), 2)] * 2


def test_it_wins_over_a_guard_which_still_gets_the_report(cluster):
    with cp.guard("1GB") as guard, pytest.raises(cp.ClosureTooLargeError):
        tune.run(strict(Model().train))
    assert guard.reports[0].budget_bytes == 10**6


def test_a_tuner_names_an_unpicklable_capture_and_a_heavy_config(cluster):
    lock = threading.Lock()
    with pytest.raises(cp.UnpicklableCaptureError, match="pickle lock"):
        tune.Tuner(cp.probe(lambda config: lock))
    with pytest.raises(cp.ClosureTooLargeError, match="param_space"):
        tune.Tuner(strict(lambda config: 1), param_space={"data": numbers(2)}).fit()


@pytest.mark.parametrize(
    "trainable", [Model().train, Model(), functools.partial(Model.train, None), lambda config: 1]
)
def test_tune_gives_it_the_same_name(trainable):
    assert Experiment.get_trainable_name(cp.probe(trainable)) == Experiment.get_trainable_name(
        trainable
    )


@pytest.mark.parametrize("bad", ["10MB", 5, None, int, [print]])
def test_what_is_no_trainable_is_refused(bad):
    with pytest.raises(TypeError, match="a function, a method, a callable object or a Trainable"):
        cp.probe(bad)


def test_an_importable_function_still_travels_by_name(script, tmp_path):
    (tmp_path / "project.py").write_text(
        "import closure_probe as cp\n"
        "TABLE = bytes(8_000_000)\n"
        "@cp.probe\n"
        "def decorated(config): return TABLE\n"
        "def plain(config): return TABLE\n"
    )
    script("""
        import closure_probe as cp, project
        assert cp.measure(project.decorated).total_bytes < 100
        assert cp.measure(cp.probe(project.plain)).total_bytes < 2000
    """)
