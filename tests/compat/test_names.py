"""The private names that the library relies on are listed, and in place."""

import ast
import re
from pathlib import Path

import pytest

import closure_probe as cp
from closure_probe.compat import names

from .listed import ALL_NAMES, listed_in

PACKAGE = Path(cp.__file__).parent
# Our own, and those of Python's that are documented or part of pickle's format.
NOT_A_LIBRARYS = {"_codecs", "_fields", "_getframe", "_replace", "_GLOBAL", "_real", "_usage"}
NOT_A_LIBRARYS |= {"_FuncPtr", "_fields_", "_handle", "_length_", "_name", "_objects", "_type_"}
# These are read with a default, or are mere endings of names.
OPTIONAL = {"_connect_or_shutdown_lock", "_rebuild"}
OPTIONAL |= {"_called", "_hooks", "_kwargs", "_set", "_last_export_"}
OPTIONAL |= {"_to_copy", "_foreach"}  # test_savings.py has these
OPTIONAL |= {"_log_softmax", "_scaled_dot_product_attention_math"}  # test_findings.py has these
# Types that ctypes and NumPy make at run time have these. test_open_files.py needs them.
OPTIONAL |= {"_argtypes_", "_dtype_", "_flags_", "_ndim_", "_restype_", "_shape_"}
OPTIONAL |= {"_PyEval_SetTrace"}  # only in Python 3.10 and 3.11, which no longer change
NOT_A_LIBRARYS |= {"_current_frames"}
# A plan that lacks one of these raises an error that says so. test_planning.py needs them.
OPTIONAL |= {"_base_scheduler", "_custom_explore_fn", "_hyperparam_bounds", "_space"}
OPTIONAL |= {"_hyperparam_mutations", "_points_to_evaluate"}
OPTIONAL |= {"_ZN9libkineto6Logger14severityLevel_E"}
OPTIONAL |= {"_zero_copy_tensors_deserializer", "_recompile_limit", "_shapes_spec"}


@pytest.mark.slow
def test_rays_names_are_in_place(script):
    script("""
        import contextlib, importlib, warnings, closure_probe as cp
        from closure_probe.cluster.hooks import ENTRY_POINTS

        warnings.filterwarnings("error", "closure_probe")  # that warning gives the name
        with cp.guard():
            for module in ENTRY_POINTS:
                with contextlib.suppress(ImportError):  # older releases lack some
                    importlib.import_module(module)
    """)


@pytest.mark.parametrize(
    "module",
    [
        "pandas_blocks",
        "pickled_names",
        "python_internals",
        "torch_calls",
        "torch_code",
        "torch_events",
        "torch_profiler",
        "torch_sessions",
        "torch_tensors",
    ],
)
def test_the_other_libraries_names_are_in_place(module):
    assert names.missing(listed_in(module)) == []


def private_words(path):
    """The private names that a file takes from something other than its own objects."""
    tree = ast.parse(path.read_text())
    own = {getattr(node, "name", None) for node in ast.walk(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            own.add(node.attr)
    words = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, ast.ImportFrom):
            words += [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            words += re.split(r"[.:]", str(node.value))
    private = {word for word in words if re.fullmatch(r"_[A-Za-z]\w*", word)}
    return {word for word in private - own - NOT_A_LIBRARYS if "closure_probe" not in word}


def test_no_private_name_is_used_outside_compat():
    outside = (path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat")
    assert {path.name: words for path in outside if (words := private_words(path))} == {}


def test_every_private_name_in_compat_is_listed():
    listed = set(re.findall(r"\w+", " ".join(ALL_NAMES)))
    used = set().union(*map(private_words, PACKAGE.glob("compat/*.py")))
    assert used - listed - OPTIONAL == set()


def test_the_manual_says_how_many_there_are():
    page = Path(__file__).parents[2] / "docs" / "entry-points.md"
    assert f"uses {len(ALL_NAMES)} private names" in " ".join(page.read_text().split())


@pytest.mark.slow
def test_a_moved_name_is_announced_at_once_and_the_rest_is_still_guarded(script):
    script("""
        import pytest, ray, ray.tune.registry, closure_probe as cp
        del ray.tune.registry._make_key

        announced = "not guarding Tune.*registry:_make_key.*still works: tasks and actors"
        with pytest.warns(RuntimeWarning, match=announced):
            cp.install(0, "raise")
        ray.init(num_cpus=1, include_dashboard=False)
        with pytest.raises(cp.ClosureTooLargeError):
            ray.remote(lambda: 1).remote()
    """)


@pytest.mark.parametrize("first", ["ray.tune", "ray.train", "ray.data", "ray.serve"])
@pytest.mark.slow
def test_hooks_wait_for_the_import_in_whatever_order_it_comes(script, first):
    pytest.importorskip(first, exc_type=ImportError)
    script(f"""
        import sys, warnings, pytest, closure_probe as cp
        warnings.filterwarnings("error", "closure_probe")
        finders = sys.meta_path.copy()
        with cp.guard(0, "raise"):
            assert "ray" not in sys.modules
            import {first}
            from ray.tune import run
            with pytest.raises(cp.ClosureTooLargeError):
                run(print)
        assert "closure_probe" not in repr([sys.meta_path, {first}.__loader__, run.__kwdefaults__])
    """)


def test_an_import_finder_without_find_spec(script, tmp_path):
    (tmp_path / "project.py").write_text("def train(config): ...")
    script("""
        import sys, pytest, closure_probe as cp, project

        class Old:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.insert(0, Old())
        with cp.guard(0, "raise"), pytest.raises(cp.ClosureTooLargeError) as caught:
            from ray import tune
            tune.run(project.train)
        assert caught.value.report.findings == ()
    """)
