"""Whose code a file is, in each way that code gets onto a machine."""

import importlib
import json
import subprocess
import sys
import sysconfig
import uuid
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import examined, found

import closure_probe as cp
from closure_probe.capture.objects.authors import Author, of_file, of_module

SOURCE = """
import threading, torch

class Client:
    def __init__(self):
        self.first, self.second = threading.Lock(), threading.Lock()

def grow(x):
    return x.repeat(1000)
"""


def pip_install(folder, name, files, target):
    """Install a real wheel that has `files`."""
    info, wheel = f"{name}-1.dist-info", folder / f"{name}-1-py3-none-any.whl"
    files = {
        **files,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in files))
    command = [sys.executable, "-m", "pip", "install", "--no-index", "--target", target, wheel]
    subprocess.run(command, check=True, capture_output=True)


@pytest.fixture
def name():
    name = f"m{uuid.uuid4().hex}"
    yield name
    sys.modules.pop(name, None)


def assert_is_treated_as(author, module):
    """Reports, repair and traces must all agree."""
    held = {"client": module.Client()}
    parts = ["obj['client'].first", "obj['client'].second"]
    expected = parts if author == "user" else ["obj['client']"]
    assert found(cp.measure(held), "unpicklable") == expected
    report = examined(held, repair=True, is_pickled_next=True).report
    assert report.rebuilt == (*expected, f"module {module.__name__}")
    with cp.trace_memory() as trace:
        module.grow(torch.ones(100))
    assert trace.lines[0].filename == (module.__file__ if author == "user" else __file__)


@pytest.mark.parametrize(
    "folder", ["my-packages", "site-packages-notes", "old/dist-packages/mine", "torchinductor_x"]
)
def test_a_users_folder_may_be_called_anything(tmp_path, monkeypatch, name, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path / folder)
    assert_is_treated_as("user", importlib.import_module(name))


@pytest.mark.slow
def test_a_target_install_is_a_library_and_a_file_beside_it_is_not(tmp_path, monkeypatch, name):
    pip_install(tmp_path, name, {f"{name}/__init__.py": SOURCE}, tmp_path / "project")
    (tmp_path / "project" / "train.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path / "project")
    assert_is_treated_as("library", importlib.import_module(name))
    assert of_file(str(tmp_path / "project" / "train.py")) is Author.USER


def test_a_systems_dist_packages_need_no_list_of_files(tmp_path, monkeypatch, name):
    (tmp_path / "dist-packages").mkdir()
    (tmp_path / "dist-packages" / f"{name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path / "dist-packages")
    assert_is_treated_as("library", importlib.import_module(name))


@pytest.mark.slow
def test_an_editable_install_is_the_users(tmp_path):
    """The wheel is what a build backend makes for `pip install -e`."""
    project, home = tmp_path / "project", tmp_path / "linked"
    (project / "mine.egg-info").mkdir(parents=True)
    (project / "mine.egg-info" / "SOURCES.txt").write_text("mine.py\n")
    (project / "mine.py").write_text("")
    venv.create(tmp_path / "environment", symlinks=True)
    home.symlink_to(tmp_path / "environment")
    paths = sysconfig.get_paths(vars={"base": home, "platbase": home})
    files = {"mine.pth": f"{project}\n{Path(cp.__file__).parents[1]}\n", "theirs.py": ""}
    pip_install(tmp_path, "mine", files, paths["purelib"])
    code = """if True:
        import mine, theirs
        from closure_probe.capture.objects.authors import of_module
        print(of_module("mine").name, of_module("theirs").name)
    """
    command = [Path(paths["scripts"], "python"), "-c", code]
    assert subprocess.check_output(command, text=True).split() == ["USER", "LIBRARY"]


def test_a_users_module_may_have_the_name_of_one_of_pythons(tmp_path, monkeypatch):
    (tmp_path / "this.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert of_module("this") is Author.RUNTIME
    importlib.import_module("this")
    try:
        assert of_module("this") is Author.USER
    finally:
        del sys.modules["this"]


@pytest.mark.parametrize(
    ("filename", "author"),
    [
        ("<ipython-input-3-5f1c>", Author.USER),
        ("/tmp/ipykernel_71/2094.py", Author.USER),
        ("<stdin>", Author.USER),
        (f"{sysconfig.get_path('stdlib')}-experiments/train.py", Author.USER),
        ("<frozen importlib._bootstrap>", Author.RUNTIME),
        (json.__file__, Author.RUNTIME),
        (cp.__file__, Author.RUNTIME),
        (torch.__file__, Author.LIBRARY),
    ],
    ids=lambda value: Path(str(value)).parent.name or str(value),
)
def test_cells_and_the_interpreters_own_files(filename, author):
    assert of_file(filename) is author


def test_modules_without_a_file():
    names = ["__main__", "made_in_memory", "builtins", "torch._C._nn", "torch.ops", None]
    user, runtime, library = Author.USER, Author.RUNTIME, Author.LIBRARY
    assert [*map(of_module, names)] == [user, user, runtime, library, library, user]
