"""What must work in any installation. Ray, torch and NumPy may each be absent."""

import importlib.util
import subprocess
import sys

import pytest

import closure_probe as cp

HAS_RAY, HAS_TORCH = (importlib.util.find_spec(name) is not None for name in ("ray", "torch"))


class Search:
    def __init__(self, size):
        self.table, self.notes = bytearray(size), [{"id": n} for n in range(5000)]
        if HAS_TORCH:
            import torch

            self.table = torch.zeros(size, dtype=torch.uint8)

    def train(self, config):
        return {"score": len(self.table)}


def test_measuring_saving_and_explaining(tmp_path, closure_budget):
    pickler = importlib.import_module("ray.cloudpickle" if HAS_RAY else "cloudpickle")
    train = cp.probe(Search(10**7).train)
    (tmp_path / "train.pkl").write_bytes(pickler.dumps(train))
    report = closure_budget(train, "11MB")
    assert report.total_bytes == cp.explain(tmp_path / "train.pkl").total_bytes
    assert [node.path for node in report.culprits] == ["self.table"]
    assert cp.measure(train, memory=True)["self.table"].memory_bytes > 10**7
    report.save(tmp_path / "report.json")
    command = [sys.executable, "-m", "closure_probe", "show", tmp_path / "report.json"]
    assert "self.table" in subprocess.check_output([*command, "--format=html"], text=True)


@pytest.mark.skipif(not HAS_RAY, reason="needs Ray")
def test_a_trainable_and_a_task_are_offloaded(cluster):
    import ray
    from ray import tune

    table = Search(110 * 2**20).table
    with cp.guard():
        results = tune.Tuner(lambda config: {"score": len(table)}).fit()
        assert results[0].metrics["score"] == ray.get(ray.remote(lambda: len(table)).remote())


@pytest.mark.skipif(not HAS_TORCH, reason="needs torch")
def test_tracing():
    assert cp.predict_memory(lambda size: lambda: Search(size), 512).peak_bytes == 512


@pytest.mark.parametrize(
    ("feature", "module"), [(cp.guard, "ray"), (cp.trace_memory, "torch")], ids=["ray", "torch"]
)
def test_a_missing_package_says_how_to_install_it(feature, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install '?{module}"), feature():
        pass
