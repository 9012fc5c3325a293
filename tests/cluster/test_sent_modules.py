"""Modules that travel with repaired code are whole and fresh, and travel on."""

import importlib
import shutil
import sys
import uuid

import pytest
import ray

import closure_probe as cp
from closure_probe.repair import sources


@pytest.fixture
def write(cluster, tmp_path, monkeypatch):
    """Write files where only this process looks, and import the first. NAME is a new name."""
    folder, name = tmp_path / "code", f"m{uuid.uuid4().hex[:8]}"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(files):
        for path, text in files.items():
            (file := folder / path.replace("NAME", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text.replace("NAME", name))
        importlib.invalidate_caches()
        first = next(iter(files)).replace("NAME", name).partition("/")[0].removesuffix(".py")
        return importlib.import_module(first)

    write.folder = folder
    yield write
    for loaded in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[loaded]


def in_worker(function, without=None):
    """The result and the report. The folder `without` is gone by then, as on another machine."""
    with cp.guard(repair=True) as guard:
        repaired = ray.remote(lambda wanted: wanted and function())
        if without:  # the first call exports it, and no worker takes that call
            ray.cancel(repaired.options(resources={"nowhere": 1}).remote(False))
            shutil.rmtree(without)
        return ray.get(repaired.remote(True)), guard.reports[0]


PACKAGE = {
    "NAME/__init__.py": """
import importlib, importlib.resources, pathlib, pkgutil
def read():
    return [
        pkgutil.get_data(__name__, "data/words.txt").decode(),
        (importlib.resources.files(__name__) / "data" / "words.txt").read_text(),
        (pathlib.Path(__file__).parent / "data" / "words.txt").read_text(),
        importlib.import_module("NAME.plugin").WORD,
        importlib.import_module("NAME_beside").WORD,
    ]
""",
    "NAME/data/words.txt": "hi",
    "NAME/plugin.py": "WORD = 'hi'",
}


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_package_has_its_data_and_the_modules_that_it_imports_by_name(write, is_elsewhere):
    write({"NAME_beside.py": "WORD = 'hi'"})
    package = write(PACKAGE)
    (words, file), report = in_worker(
        lambda: (package.read(), package.__file__), without=is_elsewhere and write.folder
    )
    assert (words, report.notes) == (["hi"] * 5, ())
    assert (file == package.__file__) != is_elsewhere


def test_data_that_is_too_large_to_send_is_named(write):
    large = "x" * (sources.MOST_DATA_BYTES + 1)
    package = write({"NAME/__init__.py": "", "NAME/corpus.txt": large, "NAME/words.txt": "hi"})
    [note] = in_worker(lambda: package.__name__)[1].notes
    assert f"lacks {package.__name__}/corpus.txt, unless" in note


def test_globals_that_the_driver_has_changed_are_named(write):
    module = write(
        {"NAME.py": "RATE, _ = 1, 2\nSIZE = 3\nROWS = []\nKEPT = 5\ndef f(): return SIZE"}
    )
    assert in_worker(lambda: module.f())[1].notes == ()
    module.SIZE, module.f, module.added = 4, lambda: 0, 1
    module.ROWS.append(1)
    result, report = in_worker(lambda: module.f())
    assert (result, len(report.notes)) == (3, 1)
    assert "without your changes to SIZE, ROWS, f, added." in report.notes[0]


def nested(function, depth):
    def call(depth):
        return ray.get(ray.remote(num_cpus=0)(call).remote(depth - 1)) if depth else function()

    return lambda: call(depth)


@pytest.mark.parametrize("depth", [0, 2])
def test_no_worker_keeps_an_earlier_version(write, depth):
    base = write({"NAME_base.py": "K = 0"})
    user = write({"NAME.py": "from NAME_base import K\ndef f(): return K"})
    for version in (1, 2, 1):
        write({"NAME_base.py": f"K = {version}"})
        importlib.reload(base), importlib.reload(user)
        assert in_worker(nested(lambda: base.K, depth))[0] == version
        assert in_worker(nested(lambda: user.f(), depth))[0] == version


def test_a_module_reaches_an_actor_and_an_argument_that_a_worker_submits(write):
    module = write({"NAME.py": "class Net:\n    def answer(self): return 7"})

    def submit():
        actor = ray.remote(num_cpus=0)(module.Net).remote()
        by_argument = ray.remote(num_cpus=0)(lambda net: net.answer()).remote(module.Net())
        return ray.get([actor.answer.remote(), by_argument]), module.Net()

    (answers, net), _ = in_worker(submit)
    assert (answers, type(net)) == ([7, 7], module.Net)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_module_reaches_a_child_process(write, method):
    module = write({"NAME.py": "import sys\ndef leave(): sys.exit(7)"})

    def start():
        import multiprocessing

        (child := multiprocessing.get_context(method).Process(target=module.leave)).start()
        child.join()
        return child.exitcode

    assert in_worker(start, without=write.folder)[0] == 7


@pytest.mark.long
def test_a_module_beside_the_script_on_a_node_that_cannot_see_it(script, tmp_path):
    (tmp_path / "my_model.py").write_text("def score(): return 7")
    script("""
        import importlib.machinery, os, sys, pytest, ray, closure_probe as cp, my_model
        from ray.cluster_utils import Cluster

        folder = os.path.dirname(my_model.__file__)

        def hide_folder_on_the_far_node():
            class Blind(importlib.machinery.PathFinder):
                @classmethod
                def find_spec(cls, name, path=None, target=None):
                    spec = super().find_spec(name, path, target)
                    return None if spec and str(spec.origin).startswith(folder) else spec

            if os.environ.get("IS_FAR"):
                sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Blind

        small = {"num_cpus": 1, "object_store_memory": 10**8}
        head = {"include_dashboard": False, "resources": {"near": 1}, **small}
        cluster = Cluster(True, head_node_args=head)
        try:
            os.environ["IS_FAR"] = "1"
            cluster.add_node(resources={"far": 1}, **small)
            del os.environ["IS_FAR"]
            hiding = {"worker_process_setup_hook": hide_folder_on_the_far_node}
            ray.init(cluster.address, runtime_env=hiding)
            far = ray.remote(num_cpus=0, resources={"far": 1})
            with cp.guard() as guard, pytest.raises(Exception, match="my_model"):
                ray.get(far(lambda: my_model.score()).remote())
            assert guard.reports[0].paths_with("unloadable") == ["my_model"]
            with cp.guard(repair=True):
                near = ray.remote(num_cpus=0, resources={"near": 1})
                passing_on = near(lambda: ray.get(far(lambda: my_model.score()).remote()))
                assert ray.get(passing_on.remote()) == 7
                assert ray.get(far(lambda: my_model.score()).remote()) == 7
        finally:
            ray.shutdown()
            cluster.shutdown()
    """)
