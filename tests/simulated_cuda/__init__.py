"""Two CUDA devices in host memory, for the CPU build of torch.

Torch's CPU build knows the CUDA device type, and only lacks its parts. `native/` registers an
allocator, a device guard and kernels. `site/` loads those into each process that imports torch,
Ray's workers included, and fills in `torch.cuda`. docs/gpus.md says what is real in the result.
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "simulated-cuda"


def activate():
    """Give this process and its children the devices. Return why that cannot be done, or None."""
    spec = importlib.util.find_spec("torch")
    if spec is None:
        return "torch is not installed"
    torch = Path(spec.origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        return "this torch has real CUDA, so no device can be simulated"
    if sys.platform != "linux" or not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        return "simulating a device takes Linux and a C++ compiler"
    assert "torch" not in sys.modules, "the devices have to be there before torch is"
    site = _built(torch, compiler)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))
    sys.path.insert(0, str(site))
    importlib.import_module("simulation").wait_for_torch()
    return None


def _built(torch, compiler):
    """The folder for the import path. It is called site-packages, so traces see a library there.

    It serves every environment that has this build of torch, as it holds no path to any.
    """
    sources = [*sorted([*HERE.glob("native/*"), *HERE.glob("site/*.py")]), torch / "version.py"]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    site = BUILDS / key[:16] / "site-packages"
    if not site.exists():
        site.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=site.parent))
        shutil.copytree(HERE / "site", scratch, dirs_exist_ok=True)
        command = [compiler, "-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch / 'include'}"]
        command += [HERE / "native" / "library.cpp", "-o", scratch / "devices.so"]
        command += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        scratch.rename(site)
    return site
