"""Inside IPython, and inside the kernel of a notebook."""

import sys
import types

import pytest
from helpers import numbers, scores

import closure_probe as cp


def test_the_line_on_what_moved_comes_again_after_the_run(cluster, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    data = numbers(1)
    with cp.guard(0):
        scores(lambda config: {"score": len(data)})
    said = [record.message for record in caplog.records if record.name == "closure_probe"]
    assert len(said) == 2
    assert said[0] == said[1]
    assert said[0].endswith("Workers on a node share all of data.")


def test_a_trace_names_the_cell(script):
    pytest.importorskip("IPython")
    script("""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        cell = "import torch, closure_probe as cp\\nwith cp.trace_memory() as trace: torch.ones(9)"
        shell.run_cell(cell, store_history=True).raise_error()
        assert "Cell In[1]:2  with cp.trace_memory()" in str(shell.user_ns["trace"])
    """)
