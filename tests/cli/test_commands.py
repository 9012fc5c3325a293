import json
import os
import pickle
import py_compile
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PROJECT = """
    print("loading")
    TABLE = bytes({size})

    def train(config):
        return TABLE

    if __name__ == "__main__":
        raise SystemExit("must not run")
"""


@pytest.fixture
def cli(tmp_path):
    def run(*args, status=0, env=None, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "closure_probe", *args]
        options = {"cwd": tmp_path, "env": {**os.environ, **(env or {})}}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_measure_a_file_as_a_script_and_a_module_as_an_import(cli):
    done = cli(
        "measure", "project.py:train", "--format", "json", project=PROJECT.format(size=10**6)
    )
    assert json.loads(done.stdout)["culprits"] == ["TABLE"]
    assert done.stderr == "loading\n"
    assert cli("measure", "project:train").stdout.startswith("train pickles to 32 B")
    assert "over the budget" in cli("measure", "project:TABLE", "--budget", "1kB", status=1).stdout
    cli("measure", "project:TABLE", env={"CLOSURE_PROBE_BUDGET": "1kB"}, status=1)


def test_save_show_and_diff(cli, tmp_path):
    cli("measure", "project.py:train", "-o", "old.json", project=PROJECT.format(size=10**6))
    cli("measure", "project.py:train", "-o", "new.json", project=PROJECT.format(size=3 * 10**6))
    assert "TABLE" in cli("show", "old.json", "--budget", "2MB").stdout
    assert (
        "+1.9 MiB  TABLE" in cli("diff", "old.json", "new.json", "--budget", "2MB", status=1).stdout
    )
    cli("diff", "old.json", "new.json", "-o", "diff.html")
    assert "train grew by 1.9 MiB" in (tmp_path / "diff.html").read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "required"),
        (["measure", "project.py"], "neither module:name nor file.py:name"),
        (["measure", "absent:train"], "No module named 'absent'"),
        (["measure", "project.py:absent"], "has no absent"),
        (["measure", "project.py:train", "--budget", "10 MBxyz"], "10 MiB"),
        (["measure", "project.py:train", "-o", "project.py"], "would overwrite"),
        (["measure", "project.py:train", "-o", "no/such.json"], "folder that exists"),
        (["show", "absent\x1b.json"], "absent\\x1b.json: No such file"),
        (["show", "project.py"], "project.py is not JSON"),
        (["explain", "project.py"], "project.py is not a pickle"),
        (["explain", "."], "not a regular file"),
        (["run"], "needs a script"),
        (["run", "absent.py"], "No such file"),
        (["run", "-m", "absent"], "no module named absent"),
    ],
)
def test_bad_usage_exits_with_two(cli, args, message):
    done = cli(*args, status=2, project=PROJECT.format(size=1))
    assert message in done.stderr
    assert "Traceback" not in done.stderr


INTROSPECTING = """
import atexit, sys

def look():
    main = sys.modules["__main__"]
    names = {name: type(value).__name__ for name, value in sorted(vars(main).items())}
    spec = __spec__ and __spec__.name
    print(vars(main) is globals(), names, spec, __package__, sys.argv, sys.path)

print(__name__, __file__, {"ray", "numpy"} & set(sys.modules))
for name in OWN_MODULES:
    print(name, getattr(__import__(name), "whose", "standard"))
look()
atexit.register(look)
sys.exit(7)
"""
# We import all of these. Python's own `time` cannot be hidden, nor can a module by a bare folder.
OWN_MODULES = ["statistics", "html", "difflib", "csv", "json", "argparse", "time", "pickletools"]


@pytest.mark.parametrize("command", ["closure-probe", "python -m closure_probe"])
@pytest.mark.parametrize("target", ["app/main.py", "app/main.pyc", "app", "app.zip", "-m main"])
def test_run_is_as_python_would_run_it(tmp_path, command, target):
    app = tmp_path / "app"
    (app / "pickletools").mkdir(parents=True)
    for name in OWN_MODULES[:-1]:
        (app / f"{name}.py").write_text("print('importing', __name__); whose = 'own'")
    for name in ("main.py", "__main__.py"):
        (app / name).write_text(INTROSPECTING.replace("OWN_MODULES", repr(OWN_MODULES)))
    py_compile.compile(app / "main.py", app / "main.pyc")
    shutil.make_archive(app, "zip", app)
    first, *others = command.split()

    def run(*start):
        args = [*target.split(), "--budget", "mine", "-m", "--", "-o", "a b"]
        folder = app if target == "-m main" else tmp_path
        done = subprocess.run([*start, *args], capture_output=True, text=True, cwd=folder)
        return done.returncode, done.stdout, done.stderr

    plain = run(sys.executable)
    assert run(Path(sys.executable).with_name(first), *others, "run", "--budget", "1MB") == plain
    assert "statistics own" in plain[1]


@pytest.mark.slow
def test_run_rescues_an_unchanged_script_and_saves_its_report(cli, running_ray, tmp_path):
    train = """
        import numpy as np, ray
        from ray import tune

        ray.init()
        data = np.ones(110 * 2**17)
        analysis = tune.run(lambda config: {"n": data.sum()}, num_samples=2)
        assert [trial.last_result["n"] for trial in analysis.trials] == [len(data)] * 2
    """
    assert "closure_probe moved" in cli("run", "-o", "report.json", "train.py", train=train).stderr
    assert json.loads((tmp_path / "report.json").read_text())["culprits"] == ["data"]


def test_run_names_its_own_flags_for_what_is_large_and_cannot_be_pickled(cli):
    train = """
        import threading
        from ray import tune

        class Learner:
            def __init__(self):
                self.table, self.parts = bytes(10**8), {"it's": threading.Lock()}

            def train(self, config):
                return {"rows": len(self.table)}

        tune.run(Learner().train)
    """
    said = cli("run", "train.py", train=train, status=1).stderr
    assert "UnpicklableCaptureError: Ray cannot pickle self.parts" in said
    assert "Pass --repair to" in said
    assert shlex.join(["--leave", """self.parts["it's"]"""]) in " ".join(said.split())
    assert "repair=True" not in said


def test_help_imports_neither_ray_nor_torch(cli):
    done = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "closure_probe.cli" in imported
    assert not {"ray", "torch", "numpy"} & imported


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_and_progress_on_a_terminal(tmp_path, no_color):
    pty = pytest.importorskip("pty")
    (tmp_path / "slow.py").write_text(
        "import time\n"
        "class Slow:\n"
        "    def __reduce__(self):\n"
        "        time.sleep(1)\n"
        "        return bytes, ()\n"
        "held = {'\\x1b[2J': bytes(10**6), 'slow': Slow()}\n"
    )
    ours, theirs = pty.openpty()
    env = {**os.environ, "NO_COLOR": no_color, "TERM": "xterm"}
    command = [sys.executable, "-m", "closure_probe", "measure", "slow.py:held"]
    subprocess.run(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env, check=True)
    shown = os.read(ours, 10_000)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert b"Measuring slow.py:held" in shown
    assert b"\x1b[2J" not in shown
    assert (b"\x1b[" in shown) == (not no_color)


def test_explain(cli, tmp_path):
    (tmp_path / "params.pkl").write_bytes(pickle.dumps({"data": bytes(10**6)}))
    assert "obj['data']" in cli("explain", "params.pkl").stdout


def test_a_dry_run_reports_the_first_submission_and_starts_nothing(tmp_path):
    (tmp_path / "train.py").write_text(
        "import atexit, numpy, ray\nray.init(num_cpus=1)\n"
        "atexit.register(lambda: print('started:', ray.is_initialized()))\n"
        "ref, 数据 = ray.put(1), numpy.ones(10**6)\n"
        "try: ray.remote(lambda: (ref, 数据)).remote()\nexcept Exception: pass\nprint('went on')\n",
        encoding="utf-8",
    )
    command = [
        sys.executable,
        "-m",
        "closure_probe",
        "run",
        "--dry-run",
        "--budget",
        "1MB",
        "train.py",
    ]
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, "went on" in done.stdout) == (1, False), done.stderr
    assert "100%  \\u6570\\u636e" in done.stdout
    assert "started: False" in done.stdout


def test_measure_calls_a_factory_and_takes_a_pickler(tmp_path):
    (tmp_path / "model.py").write_text("def make(): return {'step': lambda: 0}")
    command = [
        sys.executable,
        "-m",
        "closure_probe",
        "measure",
        "model:make()",
        "--pickler",
        "pickle",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "obj['step'] [unpicklable]" in done.stdout) == (1, True), done.stderr
