"""Do random things to a folder's files in a sandbox, and the same to its twin for real."""

import contextlib
import io
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from closure_probe.predict import landlock
from closure_probe.predict.sandbox import Sandbox

NAMES = ["best.pt", "log.txt", "new", "old", "old/a.pt", "new/b.pt", "link"]


def filled(folder):
    (folder / "old").mkdir(parents=True)
    for name in ("best.pt", "log.txt", "old/a.pt"):
        (folder / name).write_text(f"last week's {name}")
    (folder / "link").symlink_to(folder / "best.pt")
    return folder


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.is_file() and len(p.read_bytes()) for p in paths}


def append(path, _other):
    with open(path, "a") as file:
        file.write("more")


def save_and_load(path, _other):
    torch.save(torch.ones(3), path.resolve())
    return torch.load(path).tolist()


def save_script(path, _other):
    torch.jit.save(SCRIPTED, str(path.resolve()))


ACTIONS = [
    append,
    save_and_load,
    save_script,
    lambda path, _: path.write_text("new"),
    lambda path, _: np.savetxt(path, [1]),
    lambda path, _: os.close(os.open(path.resolve(), os.O_CREAT | os.O_EXCL)),
    lambda path, _: path.mkdir(exist_ok=True),
    lambda path, _: path.touch(),
    lambda path, other: path.symlink_to(other),
    lambda path, _: path.unlink() if not path.is_dir() else shutil.rmtree(path),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, other: shutil.copyfile(path, other) and None,
    lambda path, other: path.is_symlink() or other.exists() or (path.replace(other) and None),
]


def outcomes(folder, seed):
    draw = random.Random(seed)
    for _ in range(8):
        action, names = draw.choice(ACTIONS), draw.sample(NAMES, 2)
        try:
            yield names, action(*(folder / name for name in names))
        except (OSError, RuntimeError):
            yield names, "failed"
    yield contents(folder)


def write_natively(path):
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("create table rows (n)")
    with contextlib.suppress(RuntimeError):
        torch.from_file(str(path), shared=True, size=64).fill_(1)
    script = 'echo more >> "$1"; mv "$1" "$1.old"; rm -rf "$1"; mkdir "$1"'
    subprocess.run(["sh", "-c", script, "sh", path], capture_output=True)


def in_sandbox(users, seed):
    descriptor = os.open(users, os.O_RDONLY)
    with open(users / "log.txt", "a") as log:
        sandbox.close()
        found = list(outcomes(users, seed))
        log.write("a line from training")
    with contextlib.suppress(OSError):  # the run may have deleted it
        os.rename("best.pt", "moved", src_dir_fd=descriptor, dst_dir_fd=descriptor)
    os.close(descriptor)
    with contextlib.suppress(PermissionError):
        io.FileIO(users / "unusual", "w")
    if landlock.version() > 2:
        write_natively(users / NAMES[seed % len(NAMES)])
        subprocess.run("mktemp && touch own && mv own $TMPDIR", shell=True, check=True)
    sandbox.reopen()
    return found


if __name__ == "__main__":
    SCRIPTED, root = torch.jit.script(torch.nn.Identity()), Path(sys.argv[1])
    seeds = range(int(os.getenv("SEEDS", "60")))
    for_real = [list(outcomes(filled(root / f"twin{seed}"), seed)) for seed in seeds]
    sandbox = Sandbox(tempfile.mkdtemp(dir=root))
    for seed, expected in enumerate(for_real):
        before = contents(users := filled(root / f"users{seed}"))
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(in_sandbox, users, seed).result()
        assert contents(users) == before, seed
        assert found == expected, f"{seed}\n{found}\n{expected}"
