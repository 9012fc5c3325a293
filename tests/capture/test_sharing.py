"""`shared_bytes`, against the private memory of a real worker."""

import sys

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from helpers import MIB, numbers

import closure_probe as cp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares")
HEAVY = [pytest.mark.slow, pytest.mark.integration]


def polars_frame():
    polars, rows = pytest.importorskip("polars"), 10**6
    texts = polars.Series(range(rows)).cast(polars.String).str.pad_start(24)
    return polars.DataFrame({"n": np.arange(rows), "text": texts}).sort("n")


def forest():
    x = np.arange(100_000.0)
    return pytest.importorskip("sklearn.ensemble").RandomForestRegressor(4).fit(x[:, None], x)


@pytest.mark.parametrize(
    ("make", "share"),
    [
        (lambda: [torch.ones(4 * MIB), pd.DataFrame({"n": numbers(16)}), bytes(32 * MIB)], 0.5),
        pytest.param(lambda: [np.ones(20_000) for _ in range(600)], 1, marks=pytest.mark.slow),
        pytest.param(polars_frame, 1, marks=HEAVY),
        pytest.param(forest, 0, marks=HEAVY),
    ],
    ids=["mixed", "many arrays", "polars", "forest"],
)
def test_the_rest_is_what_a_worker_holds_privately(cluster, make, share):
    data = make()
    node = cp.measure(lambda: data)["data"]
    assert node.shared_bytes / node.bytes == pytest.approx(share, abs=0.05)

    def private_memory(held):
        """With the same imports, one actor has the data and one does not."""

        class Holder:
            def read(self):
                for name in ("torch", "pandas", "pyarrow", module):
                    __import__(name)
                with open("/proc/self/status") as status:
                    kib = next(int(line.split()[1]) for line in status if "RssAnon" in line)
                return kib * 1024, held is None

        with cp.guard(0):
            actor = ray.remote(Holder).remote()
        return ray.get(actor.read.remote())[0]

    module = type(data).__module__
    added = private_memory(data) - private_memory(None)
    assert added == pytest.approx(node.bytes - node.shared_bytes, abs=node.bytes * 0.3)
