"""In a sandbox a program sees its own changes to files, and the user's files stay as they were."""

import subprocess
import sys
from pathlib import Path


def test_against_the_same_changes_made_for_real(tmp_path):
    program = Path(__file__).with_name("sandboxed.py")
    done = subprocess.run([sys.executable, program, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
