"""Keep a local Ray from calling any outside address.

By default Ray learns its own address from the route to a public DNS server, reports usage, and asks
cloud metadata services where it runs. The last happens even with reporting off, unless the home
directory has a cluster configuration.

    python local_ray.py COMMAND [ARG...]

runs a command with all of that turned off, and without a network where Linux allows it.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_WITHOUT_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@contextlib.contextmanager
def loopback_only():
    """Give this process a scratch home and the settings. Enter it before importing Ray."""
    short = "/tmp" if os.name == "posix" else None  # Ray's socket paths have a length limit
    with tempfile.TemporaryDirectory(prefix="cp", dir=short, ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        before = os.environ.copy()
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ.update(HOME=home, USERPROFILE=home, RAY_TMPDIR=home)
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.pop("RAY_ADDRESS", None)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def _without_network():
    if shutil.which("unshare"):
        trial = subprocess.run([*_WITHOUT_NETWORK, "true"], capture_output=True)
        if trial.returncode == 0:
            return _WITHOUT_NETWORK
    return []


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with loopback_only():
        sys.exit(subprocess.call([*_without_network(), *sys.argv[1:]]))
