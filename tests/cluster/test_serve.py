"""Ray Serve: our error comes before Ray's, and our advice outlasts the deploying process."""

import socket
import threading
import warnings

import pytest
import ray
from helpers import found, numbers

import closure_probe as cp
from closure_probe.cluster.serve import _add_to_the_others
from closure_probe.guards.session import SESSION

serve = pytest.importorskip("ray.serve")


@pytest.fixture
def link():
    with socket.socket() as link:
        yield link


@pytest.fixture(autouse=True)
def locks_stay_unpicklable():
    """`serve.ingress` teaches Ray to pickle locks, for the life of the process."""
    yield
    ray.cloudpickle.CloudPickler.dispatch.pop(type(threading.Lock()), None)


def model():
    class Model:
        def __init__(self, weights=None):
            self.weights = weights

    return serve.deployment(Model)


def test_an_unpicklable_capture_is_named_at_the_decorator(link):
    with cp.guard(), pytest.raises(cp.UnpicklableCaptureError, match="Ray cannot pickle link"):
        serve.deployment(lambda request: link)


def test_an_unpicklable_argument_is_named_at_bind(link):
    with cp.guard(repair=True), pytest.raises(cp.UnpicklableCaptureError) as caught:
        model().bind({"link": link})
    assert found(caught.value.report) == [("unpicklable", "weights['link']")]
    assert "repair=True" not in str(caught.value)


def test_size_is_judged_at_bind():
    with cp.guard("1MB", "raise"), pytest.raises(cp.ClosureTooLargeError, match="512 MiB"):
        model().bind(numbers(2))


def test_a_parent_is_not_charged_for_the_deployments_that_it_is_bound_to():
    with cp.guard("3MB", "raise") as guard:
        model().bind([model().bind(numbers(2)) for _ in range(2)])
    assert len(guard.reports) == 2


def test_serves_own_errors_stand():
    with cp.guard(), pytest.raises(ValueError, match="colour"):
        serve.deployment(lambda request: 0, ray_actor_options={"colour": 3})


def test_an_app_that_will_not_load_is_named_at_ingress():
    from fastapi import FastAPI

    class Settings:
        __slots__ = ("inner",)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    app = FastAPI()
    app.state.settings = Settings()
    app.state.settings.inner = 1
    with pytest.raises(RecursionError):
        serve.ingress(app)(type("Api", (), {}))
    with cp.guard(), pytest.raises(cp.UnpicklableCaptureError, match=r"Settings\.__getattr__"):
        serve.ingress(app)(type("Api", (), {}))


def test_the_weight_behind_an_app_is_named():
    from fastapi import FastAPI

    app, table = FastAPI(), numbers(2)
    app.get("/")(lambda: len(table))
    deployment = serve.deployment(serve.ingress(app)(type("Api", (), {})))
    assert cp.measure(deployment).culprits[0].path.endswith(":table")


def test_deployments_that_pass_the_limit_together_are_warned_of():
    with cp.guard(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for name in ("first", "first", "second"):
            _add_to_the_others(name, 200 * 2**20)
        with pytest.raises(cp.ClosureSizeWarning, match="first, second, third take 600"):
            _add_to_the_others("third", 200 * 2**20)
    assert not SESSION.deployed


def test_only_a_reference_of_this_process_is_a_finding(cluster, caplog):
    keeper = ray.remote(type("Keeper", (), {"put": lambda self: [ray.put(1)]})).remote()
    [theirs] = ray.get(keeper.put.remote())
    with cp.guard() as guard:
        model().bind({"ours": ray.put(1), "theirs": theirs})
    assert found(guard.reports[0]) == [("owned-reference", "weights['ours']")]
    assert "OwnerDiedError" in caplog.text


DEPLOYER = """
    import os, sys, numpy as np, ray, closure_probe as cp
    from ray import serve

    ray.init(namespace="models")

    @ray.remote(num_cpus=0)
    class Keeper:
        def __init__(self, weights):
            self.weights = weights
        def get(self):
            return self.weights

    class Model:
        def __init__(self, load):
            self.weights = load()
        def __call__(self):
            return os.getpid(), self.weights.sum()
        def die(self):
            os._exit(1)

    weights = np.ones(100_000)
    ref = ray.put(weights)
    keeper = Keeper.options(name="weights", lifetime="detached").remote(weights)
    ray.get(keeper.get.remote())
    loaders = {
        "constructor": lambda: np.ones(100_000),
        "detached": lambda: ray.get((kept := ray.get_actor("weights", "models")).get.remote()),
    }
    options = {"ray_actor_options": {"num_cpus": 0}, "health_check_period_s": 0.5}
    deployment = serve.deployment(Model, **options)
    with cp.guard() as guard:
        deployment.bind(lambda: ray.get(ref))
        serve.start(proxy_location="Disabled")
        for name, load in loaders.items():
            serve.run(deployment.bind(load), name=name, route_prefix=None)
    assert [len(report.findings) for report in guard.reports] == [1, 0, 0]
    print(guard.reports[0].findings[0].fix)
"""
USER = """
    import contextlib, time, ray
    from ray import serve

    ray.init(namespace="models")
    try:
        for handle in map(serve.get_app_handle, ("constructor", "detached")):
            first, _ = latest = handle.remote().result()
            handle.die.remote()
            while latest[0] == first:
                time.sleep(0.2)
                with contextlib.suppress(ray.exceptions.RayError):
                    latest = handle.remote().result(timeout_s=60)
            print("total", latest[1])
    finally:
        serve.shutdown()
        ray.kill(ray.get_actor("weights"))
"""


@pytest.mark.long
def test_both_fixes_survive_a_restart_after_the_deployer_has_gone(script, running_ray):
    fix = script(DEPLOYER).stdout
    assert "in the deployment's constructor, or keep it in a named actor" in fix
    assert script(USER).stdout.count("total 100000.0") == 2
