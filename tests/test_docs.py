"""Every snippet in the manual runs, and the manual names every public name and finding.

A Python block that starts with `# name.py` is saved under that name. A page's other Python blocks
run as one script. Then its `$` commands run, and then any tests that it saved.
"""

import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from helpers import scores

import closure_probe as cp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WHAT_THE_README_ASSUMES = """
from ray import tune

class Model:
    def train(self, config):
        return {"score": len(self.weights)}

model = Model()
model.weights = bytes(151 * 2**20)
"""


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def with_marks(page):
    needs_models = "transformers" in "".join(blocks(page, "python"))
    return pytest.param(page, marks=[pytest.mark.integration] if needs_models else [], id=page.name)


@pytest.mark.slow
@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if blocks(page, "python")])
def test_the_snippets_run(page, script, running_ray, tmp_path):
    source = WHAT_THE_README_ASSUMES if page.name == "README.md" else ""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block)
        else:
            source += block
    printed = script(source).stdout
    if page.name in ("index.md", "reports.md"):
        assert blocks(page, "text")[0] in printed

    commands = re.findall(r"(?m)^\$ (.*)", "".join(blocks(page, "console")))
    if list(tmp_path.glob("test_*.py")) and not commands:
        commands = ["pytest"]
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in commands:
        subprocess.run(command, shell=True, cwd=tmp_path, env=env, check=True)


def test_every_public_name_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in cp.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_every_finding_has_its_entry():
    sources = [
        *ROOT.glob("closure_probe/advice/*.py"),
        *ROOT.glob("closure_probe/step/findings/*.py"),
    ]
    sources.append(ROOT / "closure_probe/guards/arguments.py")
    code = "".join(path.read_text() for path in sources)
    codes = set(
        re.findall(r'(?:(?:Finding|Tip)\(\s*|CODE = |return (?="consider-))"([a-z0-9-]+)"', code)
    )
    assert codes == set(re.findall(r"(?m)^### (.*)", (ROOT / "docs" / "findings.md").read_text()))


def test_the_walk_through_a_submission_leaves_no_file_out(cluster):
    package, ran = Path(cp.__file__).parent, set()
    model = types.SimpleNamespace(net=torch.nn.Linear(2000, 2000), rows=[*map(str, range(10**5))])
    sys.setprofile(lambda frame, event, arg: ran.add(frame.f_code.co_filename))
    try:
        with cp.guard():
            scores(lambda config: {"score": len(model.rows)})
    finally:
        sys.setprofile(None)
    files = [Path(file) for file in ran if Path(file).is_relative_to(package)]
    names = {"describers/" if "describers" in file.parts else file.name for file in files}
    page = (ROOT / "docs" / "architecture.md").read_text()
    walk = page[page.index("## One submission") : page.index("## One traced step")]
    assert len(names) > 50
    assert [name for name in names if not re.search(f"[`/]{name}`", walk)] == []
