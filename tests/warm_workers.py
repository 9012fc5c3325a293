"""Start Ray's workers by forking a process that has imported Ray and torch already.

Each trial and actor gets a new worker, and those imports take four of its five seconds. The forked
worker runs Ray's own `default_worker.py`, with the arguments and variables that the raylet gave it.
It never has closure_probe loaded. A worker with a runtime environment of the test's starts in the
usual way. So do those of a Ray that a test starts for itself, and all with `COLD_WORKERS=1`.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_PRELOADED = ("ray.tune", "ray.data", "ray.train.torch", "torch._dynamo")
# Tune, Train and Data give their workers these, and nothing reads them on import.
_HARMLESS = {"PL_DISABLE_FORK", "POLARS_MAX_THREADS", "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"}

_LAUNCHER = """#!{python} -IS
import json, os, socket, sys

arguments, context = sys.argv[1:], {{"env_vars": {{}}}}
if arguments[0].endswith("setup_worker.py"):
    options = dict(argument.partition("=")[::2] for argument in arguments)
    context = json.loads(options.pop("--serialized-runtime-env-context"))
    del options["--language"]
    arguments = [argument for argument in arguments[1:] if argument.partition("=")[0] in options]
is_plain = context["env_vars"].keys() <= {variables!r} and not context.get("command_prefix")
is_plain &= context.get("py_executable", {python!r}) in ({python!r}, sys.argv[0])
if not (is_plain and arguments[0].endswith("default_worker.py")):
    os.execv({python!r}, [{python!r}, *sys.argv[1:]])
with socket.socket(socket.AF_UNIX) as link:
    link.connect({address!r})
    link.sendall(json.dumps([arguments, {{**os.environ, **context["env_vars"]}}]).encode())
"""


@contextlib.contextmanager
def launcher():
    """Yield a program to put in place of `sys.executable` while Ray starts."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as door:
        door.bind(address := f"{folder}/door")
        door.listen(64)
        program = Path(folder, "python")
        source = _LAUNCHER.format(python=sys.executable, address=address, variables=_HARMLESS)
        program.write_text(source)
        program.chmod(0o700)
        command = [sys.executable, __file__, str(door.fileno())]
        with subprocess.Popen(command, pass_fds=[door.fileno()]) as server:
            try:
                yield str(program)
            finally:
                server.terminate()


def _next_worker(door):
    """Fork for each request, and return that request in the child."""
    owner = os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    door.settimeout(1)
    while os.getppid() == owner:
        with contextlib.suppress(TimeoutError), door.accept()[0] as link, link.makefile() as file:
            request = json.load(file)
            if not os.fork():
                door.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return request
    sys.exit()


if __name__ == "__main__":
    del sys.path[0]
    for name in _PRELOADED:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    sys.argv, variables = _next_worker(socket.socket(fileno=int(sys.argv[1])))
    os.setsid()
    os.environ.update(variables)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
