"""Timing, memory and tables for the benchmarks. Memory is read from Linux's /proc."""

import contextlib
import gc
import inspect
import json
import os
import re
import subprocess
import sys
import time
import types
from pathlib import Path

MIB = 2**20
ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "docs" / "examples"))

_RESULT = "RESULT "


def seconds(work, repeats=3):
    """The best of a few runs."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def private_bytes(pid="self"):
    """Resident memory that no file is behind, so not the object store's pages."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024


@contextlib.contextmanager
def extra_peak():
    """Sample this process's private memory from another one, since pickling holds the GIL."""
    peak = types.SimpleNamespace()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], **pipes) as sampler:
        sampler.stdout.readline()
        start = private_bytes()
        yield peak
        peak.bytes = max(int(sampler.communicate()[0]) - start, 0)


def in_new_process(function, *args, env=None):
    """Call a benchmark module's function where nothing else has used memory or Ray."""
    module = Path(inspect.getfile(function)).stem
    call = f"{module}.{function.__name__}(*{args!r})"
    code = f"import json, {module}; print('\\n{_RESULT}' + json.dumps({call}))"
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        env={**os.environ, **(env or {})},
    )
    for line in done.stdout.splitlines():
        if line.startswith(_RESULT):
            return json.loads(line.removeprefix(_RESULT))
    raise RuntimeError(f"{call} failed:\n{done.stderr[-4000:]}")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def verdict(target, holds):
    return f"{target}: {'met' if holds else '**missed**'}"


def _sample_parent():
    import select

    print(flush=True)
    peak = 0
    while not select.select([sys.stdin], [], [], 0.003)[0]:
        peak = max(peak, private_bytes(os.getppid()))
    print(peak)


if __name__ == "__main__":
    _sample_parent()
