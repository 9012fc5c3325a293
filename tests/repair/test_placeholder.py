"""What is left behind raises at any use, and can still be overwritten, deleted and saved."""

import collections.abc
import copy
import inspect
import io
import math
import operator
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import arrived, cloudpickle


class Holder:
    pass


@pytest.fixture
def holder():
    holder = Holder()
    holder.stream, holder.rate = (n for n in range(3)), 0.1
    return arrived(holder)[0]


def enter(context):
    with context:
        pass


USES = {
    "attribute": lambda x: x.send,
    "private attribute": lambda x: x.__dict__,
    "assignment": lambda x: setattr(x, "a", 1),
    "deletion": lambda x: delattr(x, "a"),
    "default": lambda x: getattr(x, "a", None),
    "call": lambda x: x(1, self=2),
    "sum": lambda x: x + 1,
    "reflected": lambda x: 2 * x,
    "in place": lambda x: operator.iadd(x, 1),
    "equal": lambda x: x == 1,
    "less": lambda x: x < 1,
    "item": lambda x: x[0],
    "item assignment": lambda x: operator.setitem(x, 0, 1),
    "in": lambda x: 1 in x,
    "with": enter,
    "isinstance": lambda x: isinstance(x, dict),
    "abstract isinstance": lambda x: isinstance(x, collections.abc.Sized),
    "inspect": inspect.isgenerator,
    "hasattr": lambda x: hasattr(x, "send"),
    "format": lambda x: f"{x}",
    "print to": lambda x: print(1, file=x),
    "array": np.asarray,
    "tensor": lambda x: torch.ones(2).add(x),
    **{
        f.__name__: f for f in (bool, len, list, next, hash, str, float, abs, math.floor, os.fspath)
    },
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_any_use_names_the_path_the_type_and_the_remedy(holder, use):
    with pytest.raises(RuntimeError, match=r"self\.stream \(generator\).*Create it inside"):
        use(holder.stream)


def test_it_can_be_shown_overwritten_and_deleted(holder):
    assert repr(holder.stream) == "<left behind: self.stream (generator)>"
    twin = copy.copy(holder)
    holder.stream = iter([5])
    del twin.stream
    assert (next(holder.stream), vars(twin)) == (5, {"rate": 0.1})


def through_torch(obj):
    torch.save(obj, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "checkpoint",
    [
        copy.deepcopy,
        through_torch,
        lambda obj: pickle.loads(pickle.dumps(obj)),
        lambda obj: pickle.loads(cloudpickle.dumps(obj)),
    ],
)
def test_a_checkpoint_has_a_placeholder_too(holder, checkpoint):
    restored = checkpoint(checkpoint(holder))
    assert restored.rate == 0.1
    with pytest.raises(RuntimeError, match=r"self\.stream"):
        next(restored.stream)


def test_a_checkpoint_opens_with_the_standard_library_alone(holder):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    saved = pickle.dumps(vars(holder))
    done = subprocess.run([sys.executable, "-IS", "-c", code], input=saved, capture_output=True)
    assert b"<left behind: self.stream (generator)>" in done.stdout, done.stderr
