"""`explain` beside `pickle.load`, on a 1 GiB pickle of tensors."""

import pickle
import tempfile
from pathlib import Path

import torch
from harness import MIB, extra_peak, in_new_process, seconds, table, verdict

import closure_probe as cp


def load(path):
    with open(path, "rb") as file:
        pickle.load(file)


def cost(is_ours, path):
    work = (lambda: str(cp.explain(path))) if is_ours else lambda: load(path)
    with extra_peak() as peak:
        work()
    return seconds(work), peak.bytes


def run():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensors.pkl")
        path.write_bytes(pickle.dumps({f"layer{n}": torch.ones(MIB) for n in range(256)}))
        ours, theirs = (in_new_process(cost, is_ours, str(path)) for is_ours in (True, False))
    rows = [
        ["Time", f"{ours[0]:.3f} s", f"{theirs[0]:.3f} s", verdict("Less", ours[0] < theirs[0])],
        [
            "Extra memory",
            *(f"{peak / MIB:,.0f} MiB" for _, peak in (ours, theirs)),
            verdict("Under 5%", ours[1] < theirs[1] / 20),
        ],
    ]
    return {"explaining": table(["Figure", "`explain`", "`pickle.load`", "Target"], rows)}
