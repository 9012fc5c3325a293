"""One Ray for many modules of tests, as starting it takes longer than most of them do.

Another process starts and owns it. So a module can join as a new job and leave again, which ends
the job's workers and frees its objects. Between such modules, pytest is not connected to Ray.
"""

import contextlib
import os
import subprocess
import sys

import warm_workers

_OWNER = """
import sys, ray

sys.executable = {python!r}
options = {{"include_dashboard": False, "object_store_memory": {store}, "log_to_driver": False}}
ray.init(num_cpus=2, num_gpus={num_gpus}, **options)
ray._private.worker._global_node.kill_log_monitor()  # it polls every past worker's log files
print("address", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
"""


@contextlib.contextmanager
def started(num_gpus=None, store_bytes=2**30):
    """Give the address of a new Ray. It ends when its owner's input closes, even if pytest dies."""
    # The last Ray for Python 3.10 does not start with forked workers.
    is_warm = (
        sys.platform == "linux" and sys.version_info >= (3, 11) and not os.getenv("COLD_WORKERS")
    )
    with contextlib.ExitStack() as stack:
        python = stack.enter_context(warm_workers.launcher()) if is_warm else sys.executable
        source = _OWNER.format(num_gpus=num_gpus, store=store_bytes, python=python)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        owner = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", source], text=True, **pipes)
        )
        said = next((line for line in owner.stdout if line.startswith("address ")), None)
        assert said, "Ray did not start"
        yield said.split()[1]
        owner.communicate("\n")  # a forked child, such as a loader's worker, may keep the pipe open


@contextlib.contextmanager
def joined(address):
    """Be a job on that Ray. It starts with an empty store, and leaves no named actor behind."""
    import ray
    from helpers import eventually, stored_mib

    # Tune keeps what `with_parameters` got in earlier tests, to store it at the next `ray.init`.
    on_init = ray._private.worker._post_init_hooks
    on_init[:] = [hook for hook in on_init if not hook.__qualname__.endswith("flush")]
    # Older releases of Data keep a handle to an actor that the last job has ended.
    if stats := getattr(sys.modules.get("ray.data._internal.stats"), "StatsManager", None):
        stats._stats_actor_handle = None
    ray.init(address, log_to_driver=False)
    try:
        assert eventually(lambda: stored_mib() < 1), "an earlier job left objects in the store"
        yield
        for actor in ray.util.list_named_actors(all_namespaces=True):  # Data and Train detach some
            with contextlib.suppress(ValueError):  # it has ended since
                ray.kill(ray.get_actor(**actor))
    finally:
        ray.shutdown()
