"""The examples, run as a user would run them."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def run(example):
    command = [sys.executable, EXAMPLES / f"{example}.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.long
def test_the_demo():
    shown = run("continual_learning")
    assert all(f"self.{part}" in shown for part in ("_network", "fisher", "mean", "train_loader"))
    assert "Left behind: self.writer" in shown
    assert "Task 2: rate" in shown


@pytest.mark.slow
@pytest.mark.integration
@pytest.mark.parametrize(
    ("example", "library", "culprit"),
    [
        ("sklearn_search", "sklearn", "100%  frame"),
        ("lightning_search", "lightning", "93%  data.train_rows.dataset"),
    ],
)
def test_a_library_fails_on_plain_ray_and_works_in_a_guard(script, example, library, culprit):
    pytest.importorskip(library)
    shown = run(example)
    assert "Best loss" in shown
    assert culprit in shown
    unguarded = f"""
        import ray, runpy
        ray.init(num_cpus=2, include_dashboard=False)
        runpy.run_path({str(EXAMPLES / f"{example}.py")!r})["search"]()
    """
    assert "is too large" in script(unguarded, status=1).stderr


@pytest.mark.slow
@pytest.mark.integration
def test_hugging_face_stores_its_trainer_itself_and_works_in_a_guard():
    pytest.importorskip("transformers")
    shown = run("huggingface_search")
    assert "Best loss" in shown
    assert "within the budget" in shown
    assert "not counted: local_trainer" in shown
