"""Pickling a `portable` object again, beside cloudpickle on the object itself."""

import pickle
import timeit

import cloudpickle
import numpy as np
from harness import MIB, in_new_process, table, verdict

import closure_probe as cp


class Imported:
    def __init__(self, tables):
        self.tables, self.rate, self.names = tables, 0.1, ["loss", "accuracy"]

    def score(self, row):
        return row * self.rate


def local(tables):
    """As a class in a script or a notebook does, this one travels by value."""

    class Local:
        def __init__(self):
            self.tables, self.rate, self.names = tables, 0.1, ["loss", "accuracy"]

        def score(self, row):
            return row * self.rate

    return Local()


def microseconds():
    """The best of rounds that are taken in turn."""
    cases = {
        "A small method of a class in the script": (local([]), 300),
        "A small method of an imported class": (Imported([]), 300),
        "A method with 100 MiB of arrays": (local([np.ones(10 * MIB // 8) for _ in range(10)]), 1),
    }
    found = {}
    for name, (model, calls) in cases.items():
        wrapped = cp.portable(model.score, budget="1GB")
        ways = lambda m=model: cloudpickle.dumps(m.score, 5), lambda w=wrapped: pickle.dumps(w, 5)
        first = timeit.timeit(ways[1], number=1)
        rounds = [[timeit.timeit(way, number=calls) / calls for way in ways] for _ in range(15)]
        found[name] = [each * 1e6 for each in (*map(min, zip(*rounds, strict=True)), first)]
    return found


def run():
    header = [
        "What is sent",
        "cloudpickle",
        "`portable`, again",
        "Ratio",
        "Its first time",
        "Target",
    ]
    rows = []
    for name, (theirs, ours, first) in in_new_process(microseconds).items():
        times = (
            f"{theirs:,.0f} µs",
            f"{ours:,.0f} µs",
            f"{ours / theirs:.2f}",
            f"{first / 1e3:,.0f} ms",
        )
        rows.append([name, *times, verdict("Under 1.5", ours < 1.5 * theirs)])
    return {"resending": table(header, rows)}
