"""The contract of offloading: a parcel opens to what a plain cloudpickle round trip gives."""

import contextlib
import functools
import gc
import io
import itertools
import mmap
import os
import pickle
import sys
import tempfile
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from helpers import MIB, cloudpickle, is_mapped, parcel_of
from hypothesis import given, settings
from hypothesis import strategies as st

from closure_probe.capture.sizing.reductions import Reductions
from closure_probe.capture.sizing.skeleton import SkeletonMaker, gaps_for_ray
from closure_probe.transport.packer import pack_skeleton
from closure_probe.transport.views import StorageView, number_copies
from closure_probe.worker.mapper import address_of
from closure_probe.worker.parcel import place

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps copy-on-write")
both_ways = pytest.mark.parametrize("mapped", [True, False], ids=["mapped", "copied"])


@contextlib.contextmanager
def stored(obj):
    """A parcel whose blobs lie in a shared file, aligned as in Ray's store."""
    parcel = parcel_of(obj)
    blobs = [blob.raw() for blob in parcel.blobs]
    starts = [0, *itertools.accumulate(-(-len(blob) // 64) * 64 for blob in blobs)]
    with tempfile.TemporaryFile() as file:
        file.truncate(starts[-1] + 1)
        shared = memoryview(mmap.mmap(file.fileno(), 0))
        views = [shared[start : start + len(b)] for start, b in zip(starts, blobs, strict=False)]
        for view, blob in zip(views, blobs, strict=True):
            view[:] = blob
        before = bytes(shared)
        yield parcel._replace(blobs=[view.toreadonly() for view in views])
        assert bytes(shared) == before, "a write reached the store"


def opened(obj, mapped=True):
    with stored(obj) as parcel:
        return parcel.open([os.getpid()] if mapped else ())


def plain(obj):
    return pickle.loads(cloudpickle.dumps(obj))


class Tagged(torch.Tensor):
    pass


class TaggedArray(np.ndarray):
    pass


def with_gradient(tensor):
    tensor = tensor.detach().float().requires_grad_()
    tensor.grad = torch.ones_like(tensor)
    return tensor


def with_attribute(tensor):
    tensor = tensor.detach()
    tensor.label = "kept"
    return tensor


def readonly(array):
    array = array.view()
    array.flags.writeable = False
    return array


TENSOR_FORMS = [
    lambda t: t,
    lambda t: t.detach(),
    lambda t: t.T,
    lambda t: t[: len(t) // 2],
    lambda t: t[len(t) // 2 :],
    lambda t: t[:, ::2],
    lambda t: t[:0],
    lambda t: t[:1].expand(3, -1, -1),
    lambda t: t.conj(),
    lambda t: t.as_subclass(Tagged),
    lambda t: torch.nn.Parameter(t[: len(t) // 2], requires_grad=t.is_floating_point()),
    lambda t: torch.nn.Parameter(t[len(t) // 2 :], requires_grad=t.is_floating_point()),
    lambda t: t.to("meta"),
    lambda t: with_gradient(t.real) * 2,
    lambda t: with_gradient(t.real),
    with_attribute,
]
CPU_FORMS = [
    lambda t: t.real.float().to_sparse(),
    lambda t: t.real.float().to_sparse_csr(),
    lambda t: torch.quantize_per_tensor(t.real.float(), 0.5, 0, torch.quint8),
    lambda t: t.view(torch.uint8).numpy() if t.numel() else t,
]
ARRAY_FORMS = [
    lambda a: a,
    lambda a: a.view(),
    lambda a: a.T,
    lambda a: a[1:],
    lambda a: a[::-1, ::2],
    lambda a: a.T[::2],
    lambda a: a[:0],
    lambda a: a.reshape(-1, 2, 4).transpose(1, 0, 2),
    lambda a: np.broadcast_to(a[:1], (len(a[:1]) * 3000, 8)),
    lambda a: a.view(TaggedArray),
    lambda a: a[:50].astype(object),
    readonly,
    lambda a: readonly(a)[::2],
]
TORCH_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.cfloat]
NUMPY_TYPES = ["f8", "f2", ">i4", "u1", "?", "c8", "M8[s]", "m8[ns]", "U4", "S3", "i4,f8"]


@st.composite
def captures(draw):
    """Several forms of a few buffers, small and large, some under more than one name."""
    items = []
    for _ in range(draw(st.integers(1, 2))):
        base = np.arange(draw(st.sampled_from([20_000, 4, 0])) * 8).reshape(-1, 8) % 97
        if draw(st.booleans()):
            base = torch.tensor(base).to(draw(st.sampled_from(TORCH_TYPES)))
            forms = TENSOR_FORMS + CPU_FORMS * base.is_cpu
        else:
            base, forms = base.astype(draw(st.sampled_from(NUMPY_TYPES))), ARRAY_FORMS
        items += [form(base) for form in draw(st.lists(st.sampled_from(forms), min_size=1))[:12]]
    return items


def traits(obj):
    if isinstance(obj, np.ndarray):
        flags = obj.flags.writeable, obj.flags.aligned, obj.flags.c_contiguous
        data = obj.tolist() if obj.dtype == object else hash(obj.tobytes())
        return type(obj), obj.dtype, obj.shape, obj.strides, flags, data
    common = type(obj), obj.dtype, obj.shape, obj.layout, obj.device, vars(obj)
    common += obj.requires_grad, obj.is_leaf, obj.grad, obj.is_conj()
    if obj.is_meta:
        return common
    values = (obj.dequantize() if obj.is_quantized else obj.to_dense()).detach().to(torch.cfloat)
    common += (hash(values.resolve_conj().cpu().numpy().tobytes()),)
    if obj.layout != torch.strided:
        return common
    storage = obj.untyped_storage()
    common += storage.nbytes(), storage.data_ptr() % 64, storage.resizable()
    return *common, obj.stride(), obj.storage_offset()


def overwrite(obj):
    if isinstance(obj, np.ndarray):
        if obj.flags.writeable:
            obj[...] = np.ones((), obj.dtype)
    elif obj.layout == torch.strided and not obj.is_quantized:
        distinct = [1 if step == 0 else n for n, step in zip(obj.shape, obj.stride(), strict=True)]
        obj.detach()[tuple(map(slice, distinct))].fill_(1)


@both_ways
@given(captures())
@settings(max_examples=120)
def test_the_contract(mapped, device, items):
    expected = plain(items)
    with stored(items) as parcel:
        actual = parcel.open([os.getpid()] if mapped else ())
        for first, second in itertools.combinations(range(len(items)), 2):
            assert (actual[first] is actual[second]) == (expected[first] is expected[second])
        assert list(map(traits, actual)) == list(map(traits, expected))
        for ours, theirs in zip(actual, expected, strict=True):  # only an owner can be resized
            assert type(ours) is not np.ndarray or ours.flags.owndata >= theirs.flags.owndata
        for position in range(0, len(items), 3):  # a write shows wherever it would have shown
            overwrite(actual[position])
            overwrite(expected[position])
            assert list(map(traits, actual)) == list(map(traits, expected))


@both_ways
def test_frames_tables_and_sparse_matrices(mapped):
    rows = np.arange(50_000)
    frame = pd.DataFrame({"n": rows, "day": rows.astype("M8[s]"), "text": rows.astype(str)})
    table, matrix = pa.table({"n": rows}), scipy.sparse.eye(50_000, format="csr")
    new_frame, new_table, new_matrix = opened((frame, table, matrix), mapped)
    pd.testing.assert_frame_equal(new_frame, frame)
    new_frame.loc[0, "n"] = -1
    assert new_table.equals(table)
    assert (new_matrix != matrix).nnz == 0


@both_ways
@pytest.mark.parametrize("dtype", [torch.uint16, torch.float8_e4m3fn])
def test_dtypes_that_torch_pickles_through_an_untyped_storage(mapped, dtype):
    tensor = torch.arange(100_000).remainder(8).to(dtype)
    whole, part = opened((tensor, tensor[:10]), mapped)
    assert whole.dtype == dtype
    part.view(torch.uint8).fill_(3)
    assert torch.equal(whole.float(), tensor.float())


def test_another_class_still_gets_its_own_buffer_as_a_bytearray():
    class Raw:
        def __reduce_ex__(self, protocol):
            return list, ([pickle.PickleBuffer(np.zeros(MIB))],)

    assert type(opened(Raw())[0]) is bytearray


def test_a_model_and_its_state_dict_are_stored_once_and_arrive_apart(device):
    model = torch.nn.Linear(512, 512)
    both = model, model.state_dict()
    assert parcel_of(both).nbytes < MIB * 1.01
    new_model, state = opened(both)
    new_model.weight.data.zero_()
    assert torch.equal(state["weight"], model.weight)


@both_ways
def test_flat_rnn_weights_are_stored_once_and_arrive_flat(mapped, device):
    rnn = torch.nn.LSTM(64, 64, num_layers=2, bidirectional=True)
    flat = torch.nn.utils.parameters_to_vector(rnn.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, rnn.parameters())
    assert parcel_of(rnn).nbytes < flat.nbytes * 1.02
    _, new_rnn, state = opened((torch.optim.SGD(rnn.parameters()), rnn, rnn.state_dict()), mapped)
    assert len({p.untyped_storage().data_ptr() for p in new_rnn.parameters()}) == 1
    for value in state.values():
        value.zero_()
    batch = torch.ones(3, 1, 64)
    assert torch.equal(new_rnn(batch)[0], rnn(batch)[0])


def test_packing_copies_no_memory_and_keeps_none():
    tensor, array = torch.zeros(MIB), np.zeros(MIB)
    parcel = parcel_of((tensor, array))
    assert list(map(address_of, parcel.blobs)) == [tensor.data_ptr(), array.ctypes.data]
    alive = weakref.ref(array)
    gc.disable()
    try:
        del array, parcel
        assert alive() is None
    finally:
        gc.enable()


@linux
def test_large_tensors_are_mapped_and_small_ones_are_copied():
    assert [*map(is_mapped, opened((torch.zeros(MIB), torch.zeros(100))))] == [True, False]


@linux
def test_it_copies_when_no_process_has_the_file_open():
    with stored(torch.ones(MIB)) as parcel:
        tensor = parcel.open([2**30])
    assert (is_mapped(tensor), tensor.sum()) == (False, MIB)


@linux
def test_mappings_share_one_descriptor_and_go_with_their_tensors():
    def counts():
        gc.collect()
        with open("/proc/self/maps") as maps:
            private = sum("rw-p" in line and "(deleted)" in line for line in maps)
        return private, len(os.listdir("/proc/self/fd"))

    mappings, descriptors = counts()
    tensors = opened([torch.zeros(20_000) for _ in range(50)])
    assert counts()[0] > mappings
    assert counts()[1] == descriptors + 2  # the other is that of the source's own `mmap`
    del tensors
    assert counts() == (mappings, descriptors)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 6), st.sampled_from([None, 1, 2]))))
def test_only_the_weights_of_one_rnn_share_a_copy_and_never_where_they_overlap(spans):
    views = [StorageView(start, start + length, rnn) for start, length, rnn in spans]
    numbered = zip(views, number_copies(views), strict=True)
    for (a, copy_a), (b, copy_b) in itertools.combinations(numbered, 2):
        if copy_a == copy_b:
            assert a.rnn == b.rnn is not None
            assert a.end <= b.start or b.end <= a.start


@both_ways
@pytest.mark.parametrize("width", [4, 2000])
@pytest.mark.parametrize("form", [lambda row: row, lambda row: torch.nn.Parameter(row, False)])
def test_each_of_many_views_has_a_storage_of_its_own(mapped, width, form, device):
    rows = [form(row) for row in torch.ones(20, width)]
    rows.append(rows[-1].data.view(torch.int32))
    assert parcel_of(rows).nbytes < 20 * width * 4 + 5000
    results = []
    for new in (opened(rows, mapped), plain(rows)):
        new[0].data.resize_(2 * width).zero_()
        torch.save(new, io.BytesIO())
        results.append(list(map(traits, new)))
    assert results[0] == results[1]


@both_ways
def test_rows_whose_copies_would_fit_in_no_memory_get_only_their_own_bytes(mapped):
    table = torch.arange(8 * MIB, dtype=torch.int32).reshape(4096, -1)
    with stored([*table, table[:0], table[:, 5]]) as parcel:
        *rows, empty, column = parcel.open([os.getpid()] if mapped else ())
    assert torch.equal(torch.stack(rows), table)
    assert torch.equal(column, table[:, 5])
    assert (empty.shape, rows[-1].untyped_storage().nbytes()) == ((0, 2048), 8192)


@pytest.mark.parametrize(
    ("on_driver", "in_trial", "expected"),
    [({3}, 1, {3: 0}), ({0, 1}, 1, {0: 0, 1: 0}), ({2, 5}, 2, {2: 0, 5: 1}), ({1}, 2, {1: 1})],
)
def test_tensors_are_placed_on_the_trials_own_gpus(on_driver, in_trial, expected):
    assert place(on_driver, in_trial) == expected


@both_ways
def test_windows_and_slices_of_an_array_are_stored_once(mapped):
    base = np.arange(2.0**17)
    views = [base[5:], np.lib.stride_tricks.sliding_window_view(base, 4)[::-1], base, base[:9000]]
    assert parcel_of(views).nbytes < base.nbytes * 1.01
    copies = opened(views, mapped)
    assert list(map(traits, copies)) == list(map(traits, plain(views)))
    copies[0][:] = -1
    assert min(copy.min() for copy in copies[1:]) == 0


class Holder:
    def __init__(self, data):
        self.data = data

    def __call__(self):
        return self.data


@pytest.mark.parametrize(
    "make",
    [
        Holder,
        lambda data: Holder(data).__call__,
        lambda data: lambda: data,
        lambda data: functools.partial(bytes, data),
        lambda data: type("Made", (), {"__new__": lambda cls: data}),
    ],
    ids=["instance", "method", "function", "partial", "class"],
)
def test_a_wrapper_adds_no_second_pickle_of_its_root(make):
    root, record = make(bytes(MIB)), Reductions()
    skeleton = SkeletonMaker(gaps_for_ray()).make(root, record)
    parcel = pack_skeleton(skeleton, record, wrapper=lambda: root())
    assert len(parcel.wrapper) < 2000
    assert parcel.open()() == bytes(MIB)
