"""What a trace says of single tensors: their form, their role, their origin and their holder."""

import collections
import json
import pickle
import sys
import types
import weakref

import pytest
import torch
from helpers import MIB
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import closure_probe as cp
from closure_probe.step import open_traces


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(collections.OrderedDict(mlp=nn.Linear(64, 64), act=nn.GELU()))  # noqa: E731
        self.h = nn.Sequential(*(block() for _ in range(4)))

    def forward(self, x):
        return self.h(x)


def two_steps(batch):
    with cp.trace_memory() as trace:
        model, inputs = Net(), torch.ones(batch, 64)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(inputs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return trace


WEIGHT_BYTES = 4 * 65 * 64 * 4


def test_like_tensors_of_repeated_layers_are_one_row(device):
    trace = two_steps(4096)
    first = trace.tensors[0]
    assert first.count in (3, 4)  # the backward pass begins with several equal peaks
    assert (first.bytes, first.shape) == (first.count * MIB, (4096, 64))
    assert (first.dtype, first.operator, first.role) == ("float32", "aten::linear", "activations")
    assert (first.module, first.held_by) == ("Net.h[*].mlp", "")
    assert first.line.source == "return self.h(x)"
    assert " x float32 [4096, 64]  activations  linear  h[*].mlp" in str(trace)
    assert "Net.h[0].mlp" in [module.name for module in trace.modules]
    assert json.loads(json.dumps(trace.to_dict()))["devices"][0]["tensors"][0]["shape"] == [
        4096,
        64,
    ]
    assert pickle.loads(pickle.dumps(trace)).tensors == trace.tensors


@pytest.mark.parametrize("segment_ns", [0, 10**12], ids=["many segments", "few"])
def test_the_roles_at_the_peak_and_over_time(segment_ns, monkeypatch, device):
    monkeypatch.setattr(open_traces, "_SEGMENT_NS", segment_ns)
    about = lambda size: pytest.approx(size, rel=0.02)  # noqa: E731
    large, small = two_steps(4096), two_steps(1)
    assert large.parts["inputs"] == MIB
    assert max(next(iter(large.devices.values())).timeline_by_role["activations"]) == about(8 * MIB)
    assert small.parts["weights"] == small.parts["gradients"] == about(WEIGHT_BYTES)
    assert small.parts["optimizer"] == about(2 * WEIGHT_BYTES)
    for trace in (large, small):
        assert sum(trace.parts.values()) == trace.peak_bytes
        use = next(iter(trace.devices.values()))
        stacked = list(map(sum, zip(*use.timeline_by_role.values(), strict=True)))
        assert stacked == [level for _, level in use.timeline]
    assert all(f'<path class="{role}"' in large.to_html() for role in large.parts)


def test_the_roles_add_up_in_a_timeline_that_was_thinned():
    model, kept = nn.Linear(8, 8), []
    with cp.trace_memory() as trace:
        for step in range(600):
            model(torch.ones(step % 50 + 1, 8)).sum().backward()
            kept[:] = [*kept[-30:], torch.ones(step)]
    use = trace.devices["cpu"]
    stacked = list(map(sum, zip(*use.timeline_by_role.values(), strict=True)))
    assert stacked == [level for _, level in use.timeline]


def test_the_librarys_own_line_stands_below_the_users(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    source = "import torch\ndef half(x):\n    return x[::2]\ndef widen(x):\n    y = x + 1\n"
    (folder / "zoo.py").write_text(f"{source}    return half(y).repeat(8)  # <b>\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "zoo", raising=False)
    import zoo

    x = torch.ones(MIB // 4)
    with cp.trace_memory() as trace:
        zoo.widen(x)
    [line] = trace.lines
    assert line.source == "zoo.widen(x)"
    assert [(inner.lineno, inner.bytes // MIB) for inner in line.inner[:2]] == [(6, 4), (5, 1)]
    assert trace.tensors[0].line.inner[0].lineno == 6
    assert "in site-packages/zoo.py:6  return half(y).repeat(8)" in str(trace)
    assert "# &lt;b&gt;" in trace.to_html()


class Slotted:
    __slots__ = ("kept",)

    def __init__(self, kept):
        self.kept = kept


def module_with(value):
    module = nn.Identity()
    module.cache = value
    return nn.Sequential(module)


WRAPPERS = [
    lambda value: [0, value],
    lambda value: (value,),
    lambda value: {"a b": value},
    lambda value: {object(): value},
    lambda value: collections.deque([value]),
    lambda value: [*range(500), value],
    lambda value: types.SimpleNamespace(kept=value),
    Slotted,
    module_with,
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=4))
def test_held_by_is_a_path_that_can_be_typed(wrappers):
    with cp.trace_memory() as trace:
        root = torch.ones(MIB)
        address = root.data_ptr()
        for wrap in wrappers:
            root = wrap(root)
    assert eval(trace.tensors[0].held_by, {"root": root}).data_ptr() == address


def test_a_hooks_own_store_and_what_each_pass_adds(device):
    def watch(module):
        store = []

        def remember(_module, _inputs, output):
            store.append(output.detach())

        module.register_forward_hook(remember)

    watch(model := nn.Linear(8, 1024))
    with cp.trace_memory() as trace:
        for _ in range(100):
            model(torch.ones(16, 8))
    assert (trace.tensors[0].held_by, trace.tensors[0].bytes_per_pass) == ("remember:store", 2**16)
    assert "held by remember:store, which gains 64.0 KiB on each pass" in str(trace)


def test_arrays_that_are_views_of_tensors_hold_them():
    with cp.trace_memory() as trace:
        arrays = [torch.ones(1024).numpy() for _ in range(5)]
    assert (trace.tensors[0].held_by, trace.tensors[0].count) == ("arrays", len(arrays))


def test_a_variable_that_is_reused_is_not_taken_for_the_holder():
    def outputs():
        for _ in range(20):
            output = torch.ones(1024)
            yield output

    with cp.trace_memory() as trace:
        len(list(outputs()))
    assert (trace.tensors[0].count, trace.tensors[0].held_by) == (20, "")


def test_the_holder_is_named_when_memory_runs_out():
    def evaluate():
        outputs = []
        for _ in range(3):
            outputs.append(torch.ones(MIB))
        torch.empty(2**45)

    with pytest.raises(RuntimeError, match="held by outputs"), cp.trace_memory():
        evaluate()


def test_looking_for_holders_keeps_nothing_alive_and_runs_no_code_of_the_users():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

        __iter__ = __len__ = __getitem__ = items = None

    def configured(rate):
        config = locals()
        for _ in range(5):
            rate += torch.ones(MIB).numel()
        return list(config)

    touchy, gone = Touchy(a=1), []
    with cp.trace_memory():
        for _ in range(20):
            tensor = torch.ones(MIB)
            gone.append(weakref.ref(tensor))
        del tensor
        assert [each() for each in gone] == [None] * 20
        assert configured(1) == ["rate"] or sys.version_info < (3, 11)
    assert type(touchy) is Touchy


def test_tensors_that_refuse_questions_do_not_hide_the_others():
    base = torch.ones(4, requires_grad=True) * 2
    with torch.no_grad():
        stale = base[:2]
    base += 1
    with pytest.raises(RuntimeError):
        assert stale.grad_fn
    odd = [torch.ones(2).to_sparse(), torch.ones(2, device="meta"), nn.LazyLinear(2), stale]
    with cp.trace_memory() as trace:
        kept = [*odd, torch.ones(MIB)]
    assert trace.tensors[0].held_by == f"kept[{len(kept) - 1}]"


def test_tensors_can_be_swapped_inside_a_trace(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    with cp.trace_memory() as trace:
        a, b, model = torch.ones(MIB) + 1, torch.ones(2) + 2, nn.Linear(4, 4)
        torch.utils.swap_tensors(a, b)
        model.double()
        torch.empty(2 * MIB)
    assert (a.tolist(), model.weight.dtype) == ([3, 3], torch.float64)
    assert (trace.peak_bytes // MIB, trace.gaps) == (12, ())
