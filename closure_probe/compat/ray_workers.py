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


def worker_finds(package: str, runtime_env: Any) -> bool | None:
    """Ask a worker whether it would find `package`, or return None if none answers in time."""
    import ray

    def closure_probe_finds(name: str) -> bool:
        import importlib.util

        spec = importlib.util.find_spec(name)
        return spec is not None and not hasattr(spec.loader, "closure_probe_sources")

    options = {"runtime_env": runtime_env} if runtime_env else {}
    try:
        task = ray.remote(num_cpus=0, max_retries=0, **options)(closure_probe_finds)
        return bool(ray.get(task.remote(package), timeout=_PATIENCE_SECONDS))
    except Exception:
        return None
