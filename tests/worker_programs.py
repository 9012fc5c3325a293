"""Random programs for a worker: what it captures, and what it then does. This travels by value.

A kind makes one captured item on the driver. A verb takes the list of those items and two numbers
that choose among them, and returns what it has seen. An error counts as something seen.
"""

import contextlib
import gc
import io
import os
import pickle
import random
import sys
import threading
import uuid

import numpy as np
import ray

LENGTHS = (50, 3000, 40_000, 1_500_000)


# What is captured


def array(choose):
    values = np.arange(choose.choice(LENGTHS), dtype=choose.choice(["f8", "i4"]))
    return values[:: choose.choice([1, 1, 2])]


def arrow(choose):
    import pyarrow as pa

    parts = [np.arange(choose.choice(LENGTHS[:3])) for _ in range(choose.choice([1, 3]))]
    return pa.table({"": pa.chunked_array(parts)})


def pandas_frame(choose):
    import pandas as pd

    rows = np.arange(choose.choice(LENGTHS[:3]))
    return pd.DataFrame({"": rows, "half": rows / 2})


def polars_frame(choose):
    import polars as pl

    name, length = choose.choice(["", "a", "column_0"]), choose.choice([*LENGTHS[1:3], 300_000])
    frame = pl.DataFrame({name: np.arange(length), "b": np.ones(length)})
    return pl.concat([frame] * choose.choice([1, 2, 3]), rechunk=False)


def tensor(choose):
    import torch

    values = torch.arange(choose.choice(LENGTHS)).remainder(97).float()
    return choose.choice([values, values, values[5:], torch.nn.Parameter(values, False)])


def sparse_tensor(choose):
    import torch

    return (torch.arange(60_000).reshape(300, 200) % 2).float().to_sparse_csr()


def with_side_effects(choose):
    """Objects whose pickling uses up a generator, deletes a lock, or draws a seed."""
    draws = random.Random(choose.random())

    class Streaming:
        def __init__(self):
            self.rows = (n for n in range(3))

        def __getstate__(self):
            return {"rows": list(self.rows)}

    class Unlocking:
        def __init__(self):
            self.lock = threading.Lock()

        def __getstate__(self):
            del self.__dict__["lock"]
            return {"ready": True}

        def __setstate__(self, state):
            self.lock = threading.Lock()

    class Seeded:
        def __getstate__(self):
            return {"seed": draws.random()}

    return [choose.choice([Streaming, Unlocking, Seeded, Seeded])() for _ in range(2)]


def reference(choose):
    return ray.put(choose.randrange(100))


def named_actor(choose):
    counter = type("Counter", (), {"add": lambda self: vars(self).update(n=self.n + 1) or self.n})
    counter.n = 0
    return ray.remote(num_cpus=0)(counter).options(name=(name := uuid.uuid4().hex)).remote(), name


WITHOUT_TORCH = {array: 4, arrow: 1, pandas_frame: 0.5, polars_frame: 1, with_side_effects: 2}
WITHOUT_TORCH |= {reference: 0.5, named_actor: 0.4}
ONLY_TORCH = {tensor: 8, sparse_tensor: 1}


# What is seen of it


def library_of(item):
    return type(item).__module__.partition(".")[0]


def seen_in(item, is_child=False):
    library = library_of(item)
    if library == "numpy":
        return item.shape, str(item.dtype), float(item.sum()), item.flags.writeable
    if library == "torch":
        return tuple(item.shape), str(item.dtype), float(item.to_dense().double().sum())
    if library == "pyarrow":
        return item.column_names, [int(chunk.to_numpy().sum()) for chunk in item[0].chunks]
    if library == "pandas":
        return list(item.columns), float(item.to_numpy().sum())
    if type(item) is list:
        return [{k: v for k, v in vars(part).items() if k != "lock"} for part in item]
    if is_child or item is None:  # neither Ray nor the threads of polars work after a fork
        return None
    if library == "polars":
        return item.columns, [column.chunk_lengths() for column in item], item.sum().row(0)
    return ray.get(item[0].add.remote() if type(item) is tuple else item)


def look(items, is_child=False):
    return [outcome(seen_in, item, is_child) for item in items]


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__


def pick(items, number, *libraries):
    """An item of one of those libraries. With none to pick, the verb raises both ways."""
    fitting = [item for item in items if library_of(item) in libraries]
    return fitting[number % len(fitting)]


# What is done with it


def write(items, a, b):
    pick(items, a, "numpy", "torch")[:: b + 1] = b


def resize(items, a, b):
    item = pick(items, a, "torch").data
    length = len(item)
    item.resize_(length + b * 1000)[length:] = b
    return float(item.sum())


def write_as_output(items, a, b):
    item = pick(items, a, "torch")
    sys.modules["torch"].cat([item.clone()] * 2, out=item.resize_(0))


def free_storage(items, a, b):
    storage = (item := pick(items, a, "torch")).untyped_storage()
    size = storage.nbytes()
    storage.resize_(0).resize_(size).fill_(0)
    return float(item.sum())


def add_sparse(items, a, b):
    item = pick(items, a, "torch")
    item.add_(sys.modules["torch"].ones(item.shape).to_sparse_csr())


def save_and_load(items, a, b):
    torch, item = sys.modules["torch"], pick(items, a, "torch")
    torch.save(item, file := io.BytesIO())
    return seen_in(torch.load(io.BytesIO(file.getvalue())))


def pickle_again(items, a, b):
    item = pick(items, a, "numpy", "torch", "pyarrow", "builtins")
    return seen_in(pickle.loads(ray.cloudpickle.dumps(item)), is_child=True)


def drop(items, a, b):
    items[a % len(items)] = None
    gc.collect(0)


def rebind_all(items, a, b):
    """Replace each item with a copy of its own, which lets go of all that was mapped."""
    for position, item in enumerate(items):
        if library_of(item) in ("numpy", "torch", "pyarrow", "pandas", "polars"):
            is_kept = library_of(item) != "polars"
            items[position] = pickle.loads(pickle.dumps(item, 4)) if is_kept else None
    del item
    gc.collect()


def fill_the_store(items, a, b):
    """Make the store spill what nobody holds, and write over its pages."""
    return len([ray.put(np.full(2_000_000, 7.0)) for _ in range(7)])


def fork(items, a, b):
    """One of two processes lets go of the data, the store is reused, and then both look."""
    (wait, go), (answer, tell) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            if a % 2:
                rebind_all(items, a, b)
            os.write(tell, b".")
            os.read(wait, 1)
            os.write(tell, pickle.dumps(look(items, is_child=True)))
        finally:
            os._exit(0)
    os.read(answer, 1)
    if not a % 2:
        rebind_all(items, a, b)
    if b % 3:
        fill_the_store(items, a, b)
    os.write(go, b".")
    seen = pickle.loads(os.read(answer, 2**16))
    os.waitpid(child, 0)
    for descriptor in (wait, go, answer, tell):
        os.close(descriptor)
    return seen


def start_loader(items, a, b):
    data = sys.modules["torch"].utils.data

    class Rebinding(data.IterableDataset):
        def __iter__(self):
            rebind_all(items, a, b)
            yield repr(look(items, is_child=True))

    return list(data.DataLoader(Rebinding(), None, num_workers=1, multiprocessing_context="fork"))


VERBS = {write: 3, pickle_again: 1, drop: 1, rebind_all: 0.3, fill_the_store: 0.7, fork: 1}
TORCH_VERBS = {resize: 2, write_as_output: 1, free_storage: 1, add_sparse: 1, save_and_load: 1}
TORCH_VERBS |= {start_loader: 1}


def run(items, steps):
    """All that the worker sees, before its steps and after each."""
    seen = [look(items)]
    with contextlib.redirect_stderr(io.StringIO()):  # torch warns of sparse tensors
        for verb, a, b in steps:
            seen += outcome(verb, items, a, b), look(items)
    return repr(seen)
