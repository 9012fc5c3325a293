"""Random whole scripts give the same output with and without `portable`.

A script has some habits, such as comparing an enum or keeping a count in a global. One job uses
them all, and one of several libraries runs it in another process. `SEEDS=500` runs more scripts.
"""

import random
import textwrap

import pytest
from helpers import seeds

# The top-level code of each habit, what the main block does, and what the job returns.
HABITS = {
    "enum": ("", "", "mode == Mode.TRAIN, mode is Mode.TRAIN"),
    "dataclass": (
        "@dataclasses.dataclass\nclass Point:\n    x: int",
        "",
        "Point(1), dataclasses.asdict(Point(2))",
    ),
    "namedtuple": ("Pair = collections.namedtuple('Pair', 'a b')", "", "Pair(1, 2)"),
    "count": ("CALLS = []", "", "CALLS.append(1), len(CALLS)"),
    "initializer": ("", "", "SETTING"),
    "changed": ("RATE = 1", "RATE = 2", "RATE"),
    "class state": ("class Registry:\n    size = 1", "Registry.size = 2", "Registry.size"),
    "random": ("from random import random as draw", "", "draw() == random.Random(0).random()"),
    "cache": (
        "@functools.cache\ndef square(n):\n    return n * n",
        "square(3)",
        "square(2), square.cache_info().currsize",
    ),
    "lock": ("LOCK = threading.Lock()", "", "LOCK.locked()"),
    "shared value": ("TOTAL = multiprocessing.Value('i', 5)", "", "TOTAL.value"),
    "base class": (
        "class Base(abc.ABC):\n    pass\nclass Child(Base):\n    pass",
        "",
        "isinstance(Child(), Base), type(mode) is Mode",
    ),
}
ONLY_BY_NAME = {"cache", "lock", "shared value"}
"""Cloudpickle cannot send these, so joblib and Dask have no result to compare with."""

JOBS = {
    "function": "def job(mode):\n    return {result}",
    "partial": "def work(extra, mode):\n    return {result}\njob = functools.partial(work, 1)",
    "method": "class Model:\n    def work(self, mode):\n"
    "        return {result}\njob = Model().work",
    "class method": "class Model:\n    @classmethod\n    def work(cls, mode):\n"
    "        return {result}\njob = Model.work",
    "callable": "class Model:\n    def __call__(self, mode):\n"
    "        return {result}\njob = Model()",
    "decorated": "def logged(f):\n    return functools.wraps(f)(lambda mode: f(mode))\n"
    "@logged\ndef job(mode):\n    return {result}",
}

POOL = """
    with multiprocessing.get_context({!r}).Pool(1, set_up) as pool:
        return [pool.apply_async(job, [Mode.TRAIN]).get(60) for _ in range(2)]
"""
RUNNERS = {
    "fork": POOL.format("fork"),
    "spawn": POOL.format("spawn"),
    "executor": """
    context = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, context, set_up) as pool:
        return list(pool.map(job, [Mode.TRAIN] * 2))
    """,
    "pickle": """
    random.seed(0)
    return repr(pickle.loads(pickle.dumps(job))(Mode.TRAIN)), globals().get("CALLS", []).clear()
    """,
    "joblib": """
    import joblib
    return joblib.Parallel(2, batch_size=1)([joblib.delayed(job)(Mode.TRAIN)])
    """,
    "loader": """
    from torch.utils.data import DataLoader
    options = {"multiprocessing_context": "spawn", "worker_init_fn": set_up, "timeout": 90}
    return list(DataLoader(wrap(Rows(plain)), None, collate_fn=repr, num_workers=1, **options))
    """,
    "dask": """
    import distributed
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        return client.submit(job, Mode.TRAIN).result(60)
    """,
}

SCRIPT = """
import abc, collections, concurrent.futures, dataclasses, enum, functools, multiprocessing, pickle
import random, threading
import closure_probe as cp

SETTING = None

class Mode(enum.Enum):
    TRAIN = 1

class Rows:
    def __init__(self, job): self.job = job
    def __len__(self): return 2
    def __getitem__(self, index): return self.job(Mode.TRAIN)

def set_up(*_):
    global SETTING
    SETTING = "set up"
    random.seed(0)

def run(plain, wrap):
    job = wrap(plain)
{runner}

{top}

if __name__ == "__main__":
{main}
    run(job, lambda job: job) if {warms_up} else None
    for wrap in (lambda job: job, cp.portable):
        print(run(job, wrap))
"""


def script_from(seed):
    choose = random.Random(seed)
    runner = list(RUNNERS)[seed % len(RUNNERS)]
    allowed = HABITS.keys() - (ONLY_BY_NAME if runner in ("joblib", "dask") else set())
    habits = [HABITS[name] for name in choose.sample(sorted(allowed), 6)]
    top, main, results = map(list, zip(*habits, strict=True))
    job = choose.choice(list(JOBS.values())).format(result=", ".join(results))
    is_defined_late = runner in ("fork", "pickle", "joblib", "dask") and choose.random() < 0.5
    (main if is_defined_late else top).append(job)
    main = textwrap.indent("\n".join(main), "    ")
    warms_up = runner == "pickle"  # the job then runs here, and fills this process's cache
    return SCRIPT.format(runner=RUNNERS[runner], top="\n".join(top), main=main, warms_up=warms_up)


@pytest.mark.parametrize("seed", seeds(quick=4, slow=7))
def test_a_script_prints_the_same(script, seed):
    if "distributed" in (source := script_from(seed)):
        pytest.importorskip("distributed")
    plain, portable = script(source).stdout.splitlines()
    assert portable == plain


def test_what_a_child_lacks_goes_by_value_and_the_rest_by_name(script):
    done = script("""
        import enum, multiprocessing, closure_probe as cp
        Mode = enum.Enum("Mode", "TRAIN")
        RATE = 1
        SPARE = 1

        def rate():
            return RATE

        if __name__ == "__main__":
            RATE = SPARE = 2

            def late(mode):
                return mode is Mode.TRAIN, SPARE

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for job in (late, lambda mode: late(mode)):
                    assert pool.apply(cp.portable(job), [Mode.TRAIN]) == (True, 2)
                assert pool.apply(cp.portable(rate)) == 1
    """)
    [line] = done.stderr.splitlines()
    assert "on rate: A spawned worker imports your script afresh" in line
    assert "your changes to RATE. Pass" in line


def test_a_pool_that_was_forked_earlier_and_another_program_get_the_code(script):
    script("""
        import multiprocessing, pickle, subprocess, sys, threading, closure_probe as cp
        pool, lock = multiprocessing.get_context("fork").Pool(1), threading.Lock()

        def is_locked():
            return lock.locked()

        assert pool.apply_async(cp.portable(is_locked)).get(60) is False
        pool.terminate()
        load = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        pickled = pickle.dumps(cp.portable(is_locked))
        assert subprocess.check_output([sys.executable, "-c", load], input=pickled) == b"False\\n"
        for repair in (True, False):
            assert pickle.loads(pickle.dumps(cp.portable(is_locked, repair=repair))) is is_locked
    """)
