"""What a worker of this job can import. Ray has no public record of a worker's import path."""

from __future__ import annotations

import os
import sys
from typing import Any

from closure_probe.compat import ray_core
from closure_probe.compat.names import Feature

NAMES = ("ray._private.worker:connect@_py_driver_sys_path",)
IMPORT_PATH = Feature("be sure which of your modules workers can import", NAMES)

_PATIENCE_SECONDS = 20
_MOST_NODES = 8
_OWN_FILES = ("container", "image_uri", "worker_process_setup_hook")


def added_folders() -> list[str]:
    """The folders that Ray adds to a worker's path: the script's, and the one where it started."""
    if ray_core.is_connected() and IMPORT_PATH.works():
        return list(ray_core.worker().core_worker.get_job_config().py_driver_sys_path)
    script = os.path.dirname(os.path.realpath(sys.argv[0] if sys.argv else ""))
    return [os.getcwd(), *([script] if script in sys.path else [])]


def will_join_cluster() -> bool:
    """Whether workers will be someone else's, whom this process cannot ask yet."""
    joins = any(map(os.environ.get, ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR")))
    return ray_core.is_client() or (joins and not ray_core.is_connected())


def nodes_that_may_differ() -> tuple[str, ...]:
    """The nodes to ask whether they have this process's files. It is empty if all surely do."""
    import ray

    if not ray_core.is_connected():
        return ()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) == 1 and not any(map(ray.get_runtime_context().runtime_env.get, _OWN_FILES)):
        return ()
    working = sorted(node["NodeID"] for node in nodes if node["Resources"].get("CPU"))
    return tuple(working[:_MOST_NODES])


def workers_find(package: str, runtime_env: Any, nodes: tuple[str, ...]) -> bool | None:
    """Ask a worker on each of `nodes`, or else any one worker, whether it would find `package`.

    It is None if none says no, and some do not answer in time.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def closure_probe_finds(name: str) -> bool:
        import importlib.util

        spec = importlib.util.find_spec(name)
        return spec is not None and not hasattr(spec.loader, "closure_probe_source")

    options = {"runtime_env": runtime_env} if runtime_env else {}
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes] or ["DEFAULT"]
    try:
        task = ray.remote(num_cpus=0, max_retries=0, **options)(closure_probe_finds)
        asked = [task.options(scheduling_strategy=place).remote(package) for place in places]
        answered, late = ray.wait(asked, num_returns=len(asked), timeout=_PATIENCE_SECONDS)
        return all(ray.get(answered)) and (None if late else True)
    except Exception:
        return None
