"""Our own code, in a process that lacks the package."""

import pickle
import subprocess
import sys

import cloudpickle

from closure_probe.shipping import Shipped, shipped
from closure_probe.worker import labels, mapper, placeholder

BARE_PYTHON = [sys.executable, "-I", "-S", "-c"]


def in_bare_python(source, obj):
    prologue = "import pickle, sys; obj = pickle.load(sys.stdin.buffer)\n"
    done = subprocess.run(
        [*BARE_PYTHON, prologue + source], input=pickle.dumps(obj), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def all_shipped():
    modules = [module for name, module in sys.modules.items() if name.startswith("closure_probe.")]
    return [
        value for module in modules for value in vars(module).values() if type(value) is Shipped
    ]


def test_everything_loads_with_the_standard_library_alone_and_travels_on():
    code = all_shipped()
    assert len(code) > 40
    again = in_bare_python("sys.stdout.buffer.write(pickle.dumps(obj))", code)
    checked = "assert 'closure_probe' not in sys.modules; print(sum(map(callable, obj)))"
    assert int(in_bare_python(checked, pickle.loads(again))) == len(code)


def test_loading_it_here_changes_none_of_our_own_classes():
    before = dict(vars(mapper.PrivateMapper))
    loaded = cloudpickle.loads(cloudpickle.dumps(shipped(mapper.PrivateMapper)))
    assert loaded is not mapper.PrivateMapper
    assert dict(vars(mapper.PrivateMapper)) == before


def test_a_module_runs_once_in_a_process():
    first, second = (pickle.loads(pickle.dumps(shipped(placeholder.LeftBehind))) for _ in range(2))
    assert first is second


def test_a_traceback_has_the_lines_of_the_source():
    loaded = pickle.loads(pickle.dumps(shipped(labels.labels_in)))
    assert loaded.__code__.co_firstlineno == labels.labels_in.__code__.co_firstlineno


def test_what_users_files_hold_stays_small():
    label = labels.MovedByClosureProbe("param_space['rows']", "list, 1 MiB")
    assert len(pickle.dumps(label)) < 6000
    assert len(pickle.dumps([placeholder.LeftBehind("self.log", str(n)) for n in range(99)])) < 9000
