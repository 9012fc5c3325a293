import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import closure_probe as cp

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_public_api_type_checks_as_a_user_calls_it(tmp_path):
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "tests/typed/api.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_version_is_the_installed_one():
    assert cp.__version__ == metadata.version("closure-probe")
