import contextlib
import gc
import inspect
import os
import subprocess
import sys
import textwrap

import local_ray
import pytest
import ray_head
import simulated_cuda
from hypothesis import HealthCheck, settings

import closure_probe as cp
from closure_probe.cluster.hooks import ENTRY_POINTS
from closure_probe.compat import names
from closure_probe.guards.session import SESSION

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


NO_GPU = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--simulated-cuda", action="store_true", help="add two simulated CUDA devices")


def pytest_configure(config):
    isolation = contextlib.ExitStack()
    isolation.enter_context(local_ray.loopback_only())
    config.add_cleanup(isolation.close)
    if sys.version_info < (3, 11):
        # Its last Ray, 2.60, demands a token, which a job that joins by address sends only if told.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    config.stash[NO_GPU] = "torch sees none; `make test` runs these on a simulated one"
    if config.getoption("--simulated-cuda") and (obstacle := simulated_cuda.activate()):
        config.stash[NO_GPU] = obstacle
    if is_simulated():
        os.environ["COLD_WORKERS"] = "1"  # a worker has to learn its devices before it loads torch


def pytest_collection_finish():
    """Spare each later `gc.collect()` a walk through all of torch and Ray."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip(f"needs a GPU: {item.config.stash[NO_GPU]}")
    if item.get_closest_marker("hardware") and is_simulated():
        pytest.skip("needs a real GPU")
    for needed in item.iter_markers("ray_from"):
        pytest.importorskip("ray", minversion=needed.args[0])


def is_simulated():
    return "simulation" in sys.modules


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs a test on both devices, each in its turn being the one for new tensors."""
    import torch

    with torch.device(request.param) if request.param != "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def simulated():
    """The controls of the simulated devices, which start with nothing cached."""
    if not is_simulated():
        pytest.skip("needs the simulated device")
    import simulation

    gc.collect()
    simulation.native().empty_cache()
    yield simulation.native()
    simulation.native().set_capacity(simulation.CAPACITY)
    simulation.native().set_silent(False)
    simulation.native().set_fraction(1)


@pytest.fixture(autouse=True)
def no_hook_is_left():
    """Probes hook Ray for good, so theirs are released. Any other that is left is a fault."""
    yield
    SESSION.release_hooks(cp.probe)
    left = SESSION.watches, SESSION.hook_users, SESSION.running, hooks_in_place()
    assert not any(left), left


def hooks_in_place():
    """Read from Ray's own functions and the import system, not from the session's books."""
    loaded = (each for module, each in ENTRY_POINTS.items() if sys.modules.get(module))
    functions = (inspect.unwrap(names.resolve(name)) for each in loaded for name in each.handlers)
    return [f for f in functions if f.__code__.co_name != f.__name__] + [
        finder for finder in sys.meta_path if type(finder).__module__.startswith("closure_probe")
    ]


@pytest.fixture(scope="session")
def ray_address():
    """Where this pytest process's Ray, with two CPUs, listens."""
    with ray_head.started(num_gpus=2 if is_simulated() else None) as address:
        yield address


@pytest.fixture(scope="module")
def cluster(ray_address):
    """A job of its own on that Ray, for all of a module's tests, with nothing stored yet."""
    import ray
    from ray import tune

    with ray_head.joined(ray_address), pytest.MonkeyPatch.context() as patch:
        if not hasattr(tune, "RunConfig"):  # Ray 2.10 has it only in Train
            patch.setattr(tune, "RunConfig", ray.train.RunConfig, raising=False)
        yield


@pytest.fixture
def running_ray(ray_address, monkeypatch):
    """The test's scripts join that Ray when they connect, and do not start their own."""
    monkeypatch.setenv("RAY_ADDRESS", ray_address)


@pytest.fixture
def script(tmp_path):
    """Run source as `__main__` in a new process, where nothing is probed and Ray is not started."""

    def run(source, *args, env=None, status=0):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        done = subprocess.run(
            [sys.executable, path, *map(str, args)],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            timeout=280,
        )
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-6000:]
        return done

    return run
