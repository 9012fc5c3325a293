"""Random small training programs, made of all that `repair` handles.

A seed gives some named parts, which refer to each other, and a function that uses them. All code
is nested in functions, so that it travels by value.
"""

import contextlib
import functools
import io
import queue
import random
import sys
import threading
import weakref

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm


class Program:
    def __init__(self, seed, until_done):
        self.choose, self.until_done = random.Random(seed), until_done
        torch.manual_seed(seed)
        self.parts, self.probes = {}, {}
        """A probe takes the parts, and returns what it sees of the part with its name."""
        self.may_be_left = set()
        self.add_model()
        self.add_training()
        for add in self.choose.sample(EXTRAS, self.choose.randint(1, 5)):
            add(self)
        names = self.choose.sample(list(self.parts), len(self.parts))  # pickle meets them so
        self.parts = {name: self.parts[name] for name in names}

    def sometimes(self, chance=0.5):
        return self.choose.random() < chance

    def add(self, name, part, probe=None):
        self.parts[name] = part
        if probe:
            self.probes[name] = probe
        return part

    def add_model(self):
        how = self.choose.choice(["plain", "script", "script", "trace", "compile", "script child"])
        body = self.choose.choice([dense, dense, recurrent, tied])(self)
        if how == "script child" or (how == "script" and self.sometimes(0.3)):
            body = torch.jit.script(body)
        model = nn.Sequential(body, nn.Linear(3, 1))
        if self.sometimes(0.3):
            model.register_buffer("table", torch.rand(300_000))  # heavy enough to leave a config
        if how == "script":
            model = torch.jit.script(model)
        elif how == "trace":
            model = torch.jit.trace(model.eval(), torch.ones(4, 3))
        elif how == "compile":
            model = torch.compile(model, backend="eager")
        self.add("model", model, lambda parts: type(parts["model"]).__name__)

        layer = self.choose.choice(list(model.modules())[1:])
        if self.sometimes():
            self.add("layer", layer, lambda p: any(p["layer"] is m for m in p["model"].modules()))
        if self.sometimes():
            weight = self.choose.choice(list(model.parameters()))
            self.add("weight", weight, lambda parts: parts["weight"].flatten().tolist())
        if self.sometimes():
            model.temperature = self.add("notes", own_list())
            self.probes["notes"] = lambda parts: parts["model"].temperature is parts["notes"]
        if how != "script" and self.sometimes():
            calls = self.add("calls", own_list(), lambda parts: len(parts["calls"]))
            model.register_forward_hook(lambda module, x, y: (calls.append(1), y * 2)[1])

    def add_training(self):
        make = self.choose.choice(
            [functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam]
        )
        self.add("optimizer", make(self.parts["model"].parameters(), lr=0.05))
        scale = torch.tensor(2.0)
        if self.sometimes(0.3):
            self.add("scale", scale)
        losses = [
            lambda: lambda y: (y * scale).square().mean(),
            lambda: torch.compile(lambda y: (y * scale).square().mean(), backend="eager"),
            lambda: torch.jit.trace(lambda y: (y * scale).square().mean(), torch.ones(4, 1)),
            lambda: torch.jit.script(squared),
        ]
        self.add("loss", self.choose.choice(losses)()).weight = 0.5
        rows = TensorDataset(torch.randn(12, 3))
        workers = {"num_workers": 1, "persistent_workers": True} if self.sometimes(0.1) else {}
        self.add("loader", DataLoader(rows, 4, shuffle=self.sometimes(), **workers))
        if workers or self.sometimes(0.3):
            trainer()(self.parts)  # the optimizer has state, and the loader has workers

    def runner(self):
        """A function from the parts to what it sees of each, or the error that using it gave."""
        probes = {"training": trainer(), **self.probes}

        def run(parts):
            seen = {}
            for name, probe in probes.items():
                try:
                    seen[name] = probe(parts)
                except Exception as error:
                    seen[name] = f"{type(error).__name__}: {error}"
            return seen

        return run


def trainer():
    def train(parts):
        torch.manual_seed(0)
        model, optimizer, seen = parts["model"], parts["optimizer"], []
        for step, (batch,) in enumerate(parts["loader"]):
            model.train(step != 1)
            optimizer.zero_grad()
            loss = parts["loss"](model(batch)) * parts["loss"].weight
            loss.backward()
            optimizer.step()
            if "scale" in parts:
                parts["scale"].mul_(0.5)
            seen += [loss.item(), *(each.training for each in model.modules())]
            seen += [
                -1 if p.grad is None else p.grad.abs().sum().item() for p in model.parameters()
            ]
        return seen + [each.sum().item() for each in model.buffers()]

    return train


def own_list():
    return type("Calls", (list,), {})()  # Tune would copy a plain list in a config


def squared(y, power: float = 2.0):
    return y.abs().pow(power).mean()


def dense(program):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Sequential(nn.Dropout(0.2)))


def tied(program):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def recurrent(program):
    class Recurrent(nn.Module):
        def __init__(self, cell):
            super().__init__()
            self.rnn = cell(3, 3)

        def forward(self, x):
            return self.rnn(x.unsqueeze(1))[0].squeeze(1)

    return Recurrent(program.choose.choice([nn.LSTM, nn.GRU]))


def locks(program):
    lock = program.choose.choice([threading.Lock, threading.RLock])()
    program.add("lock", lock, lambda parts: parts["lock"].acquire(False))
    condition = threading.Condition(lock)
    program.add("condition", condition, lambda p: p["condition"].acquire.__self__ is p["lock"])
    if program.sometimes(0.3):
        lock.acquire()
        program.may_be_left |= {"lock", "condition"}


def event(program):
    flag = program.add("event", threading.Event(), lambda p: (p["event"].wait(0), p["event"].why))
    flag.why = "stop early"
    if program.sometimes():
        flag.set()


def semaphore(program):
    slots = program.choose.choice([threading.Semaphore, threading.BoundedSemaphore])(2)
    program.add("slots", slots, lambda parts: [parts["slots"].acquire(False) for _ in range(3)])
    for _ in range(program.choose.randint(0, 2)):
        slots.acquire()
        program.may_be_left.add("slots")


def cached(program):
    counter = iter(range(100))
    next_id = functools.cache(lambda key: next(counter))
    program.add("cached", next_id, lambda parts: [parts["cached"](key) for key in "aba"])
    if program.sometimes():
        next_id("b")


def bar(program):
    file = program.choose.choice([io.StringIO(), sys.stderr])
    progress = program.until_done.enter_context(tqdm(total=5, file=file, delay=1000))
    progress.update(program.choose.randint(0, 3))
    program.add("bar", progress, lambda parts: (parts["bar"].update(), parts["bar"].n)[1])


def weak(program):
    stays = nn.ReLU()
    program.until_done.callback(lambda: stays)
    target = program.choose.choice([program.parts["model"], stays])
    program.add("weak", weakref.ref(target), lambda p: (p["weak"]() is p["model"], not p["weak"]()))
    if target is stays:
        program.may_be_left.add("weak")


def wrapper(program):
    class Wrapper:
        def __init__(self, inner):
            self.inner, self.lock = inner, threading.Lock()

        def __getattr__(self, name):
            return getattr(self.inner, name)

    probe = lambda parts: parts["wrapper"].param_groups is parts["optimizer"].param_groups  # noqa: E731
    program.add("wrapper", Wrapper(program.parts["optimizer"]), probe)


def failure(program):
    class Diverged(Exception):
        def __init__(self, step, model):
            super().__init__(f"at step {step}")
            self.model = model

    probe = lambda p: (str(p["error"]), p["error"].model is p["model"])  # noqa: E731
    program.add("error", Diverged(3, program.parts["model"]), probe)


def own_to_each_process(program):
    program.add("add", torch.ops.aten.add.Tensor, lambda p: p["add"] is torch.ops.aten.add.Tensor)
    program.add("cudnn", torch.backends.cudnn, lambda parts: parts["cudnn"].benchmark)
    if program.sometimes():
        program.until_done.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True))


def never_travels(program):
    program.add("stream", (n for n in range(3)), lambda parts: next(parts["stream"]))
    program.add("jobs", queue.Queue(), lambda parts: parts["jobs"].empty())
    program.may_be_left |= {"stream", "jobs"}


EXTRAS = [locks, event, semaphore, cached, bar, weak, wrapper, failure]
EXTRAS += [own_to_each_process, never_travels]


@contextlib.contextmanager
def program_from(seed):
    with contextlib.ExitStack() as until_done:
        yield Program(seed, until_done)
