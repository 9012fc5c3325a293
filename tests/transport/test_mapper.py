"""Pooled pieces stay apart, and a worker that cannot map says why."""

import gc
import io
import mmap
import os
import pickle
import random
import sys
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import MIB, eventually, is_mapped, parcel_of

from closure_probe.worker import mapper

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux maps")


@pytest.fixture
def in_store(tmp_path):
    """Moves a parcel's blobs into shared mappings of open files, as Ray's store has them."""
    mapper.PrivateMapper.has_told = False
    files = []

    def stored(blob):
        files.append((tmp_path / str(len(files))).open("w+b"))
        files[-1].write(blob.raw())
        files[-1].flush()
        return memoryview(mmap.mmap(files[-1].fileno(), 0)).toreadonly()

    yield lambda parcel: parcel._replace(blobs=[*map(stored, parcel.blobs)])
    for file in files:
        file.close()


def pieces_from(seed):
    choose = random.Random(seed)
    tensors = [torch.rand(choose.choice([3, 300, 3001, 40_000])) for _ in range(4)]
    arrays = [np.arange(choose.choice([3, 300, 3001, 40_000]), dtype="f4") for _ in range(3)]
    bases = (choose.choice(tensors + arrays) for _ in range(20))
    return [base[choose.choice([0, 0, 2]) :: choose.choice([1, 1, 2])] for base in bases]


@pytest.mark.parametrize("maps", [True, False])
@pytest.mark.parametrize("seed", range(15))
def test_pooled_pieces_are_as_independent_as_plain_pickle_makes_them(in_store, seed, maps):
    pieces = pieces_from(seed)
    parcel = in_store(parcel_of(pieces, pools_small=True))
    ours, plain = parcel.open([os.getpid()] * maps), pickle.loads(pickle.dumps(pieces))
    for each in (ours, plain):
        for number, piece in enumerate(each):
            piece += number
    assert [piece.tolist() for piece in ours] == [piece.tolist() for piece in plain]
    again = parcel.open([os.getpid()] * maps)
    assert [piece.tolist() for piece in again] == [piece.tolist() for piece in pieces]


def test_many_small_tensors_take_one_aligned_mapping(in_store):
    parcel = parcel_of([torch.rand(301) for _ in range(200)], pools_small=True)
    addresses = [tensor.data_ptr() for tensor in in_store(parcel).open([os.getpid()])]
    assert addresses[0] % 64 == 0
    assert addresses == [addresses[0] + 1216 * n for n in range(200)]


def test_a_store_whose_device_numbers_differ_is_mapped(in_store, monkeypatch):
    parcel = in_store(parcel_of(torch.ones(MIB)))
    ranges = [r._replace(file=r.file._replace(device=-1)) for r in mapper._shared_ranges()]
    monkeypatch.setattr(mapper, "_shared_ranges", lambda: ranges)
    assert is_mapped(parcel.open([os.getpid()]))


def test_a_worker_that_cannot_reach_the_store_says_so_once(in_store, capsys):
    parcel = in_store(parcel_of(torch.ones(MIB)))
    assert not is_mapped(parcel.open([os.getppid()]))
    assert not is_mapped(parcel.open([os.getppid()]))
    [line] = capsys.readouterr().err.splitlines()
    assert "its own copy of 4.0 MiB" in line
    assert "another container" in line


def test_a_copy_that_was_asked_for_is_not_remarked_on(in_store, capsys):
    assert not is_mapped(in_store(parcel_of(torch.ones(MIB))).open())
    assert capsys.readouterr().err == ""


def load_into_observer(tensor):
    observer = torch.ao.quantization.PerChannelMinMaxObserver()
    observer.min_val = tensor
    observer.load_state_dict({**observer.state_dict(), "min_val": torch.ones(2 * len(tensor))})


def free_and_refill(tensor):
    size = tensor.untyped_storage().nbytes()
    tensor.untyped_storage().resize_(0).resize_(size)
    tensor.fill_(3)


WAYS_TO_GROW = {
    "resize_": lambda t: t.resize_(2 * len(t))[len(t) // 2 :].fill_(2),
    "out=": lambda t: torch.cat([torch.ones(len(t))] * 2, out=t.resize_(0)),
    "set_": lambda t: t.set_(t.untyped_storage(), 0, (2 * len(t),)).fill_(2),
    "an observer": load_into_observer,
    "freeing": free_and_refill,
    "share_memory_": lambda t: t.share_memory_(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("length", [1000, 50_000], ids=["pooled", "alone"])
@pytest.mark.parametrize("grow", WAYS_TO_GROW.values(), ids=WAYS_TO_GROW)
def test_a_tensor_is_shared_until_it_grows_and_its_neighbour_stays(in_store, grow, length):
    plain = [torch.rand(length), torch.rand(length)]
    ours = in_store(parcel_of(plain, pools_small=True)).open([os.getpid()])
    assert [*map(is_mapped, ours)] == [True, True]
    grow(ours[0]), grow(plain[0])
    assert [*map(is_mapped, ours)] == [False, True]
    torch.save(ours, saved := io.BytesIO())
    assert all(map(torch.equal, torch.load(io.BytesIO(saved.getvalue())), plain))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_gains_elements(in_store):
    plain = (torch.arange(60_000).reshape(300, 200) % 2).float().to_sparse_csr()
    ours = in_store(parcel_of(plain)).open([os.getpid()])
    assert is_mapped(ours.values())
    ones = torch.ones(300, 200).to_sparse_csr()
    assert torch.equal(ours.add_(ones).to_dense(), plain.add_(ones).to_dense())


def test_growing_lets_go_of_the_stored_data(in_store):
    parcel = in_store(parcel_of(torch.ones(MIB)))
    source, tensor = weakref.ref(parcel.blobs[0].obj), parcel.open([os.getpid()])
    del parcel
    assert source() is not None
    tensor.resize_(2 * MIB)
    assert source() is None


@pytest.mark.parametrize("pools_small", [False, True])
def test_tensors_are_copied_where_the_fields_are_not_found(
    in_store, monkeypatch, capsys, pools_small
):
    # As if the flag had moved: no byte that is tried changes the answer.
    monkeypatch.setattr(torch.UntypedStorage, "resizable", lambda storage: True)
    data = [torch.ones(MIB), torch.ones(1000)]
    ours = in_store(parcel_of(data, pools_small=pools_small)).open([os.getpid()])
    assert not any(map(is_mapped, ours))
    assert [tensor.resize_(2 * MIB)[:1000].sum() for tensor in ours] == [1000, 1000]
    assert "could not grow in this torch" in capsys.readouterr().err


KINDS = {
    "tensor": lambda: torch.ones(MIB),
    "array": lambda: np.ones(MIB),
    "arrow": lambda: pa.array(np.ones(MIB)),
    "pooled": lambda: torch.ones(1000),
}


@pytest.fixture(params=KINDS)
def mapped(request, in_store):
    """A list with one mapped object, and a function that says if its source is still held."""
    parcel = in_store(parcel_of(KINDS[request.param](), pools_small=True))
    source = weakref.ref(parcel.blobs[0].obj)
    return [parcel.open([os.getpid()])], lambda: gc.collect() is None or source() is not None


def in_child(work):
    """Fork, and return the child's id. Its exit status is 0 if `work` returns something true."""
    if pid := os.fork():
        return pid
    try:
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)


def test_a_child_that_drops_the_data_does_not_free_its_source(mapped):
    data, is_held = mapped
    assert os.waitpid(in_child(lambda: data.clear() or is_held()), 0)[1] == 0
    data.clear()
    assert not is_held()


@pytest.mark.parametrize("heir", ["child", "orphaned grandchild", "child without descriptors"])
def test_the_source_is_held_until_the_last_heir_has_ended(mapped, heir, tmp_path):
    data, is_held = mapped

    def wait():
        if heir == "child without descriptors":
            os.closerange(3, 4096)
        (tmp_path / "ready").touch()
        return eventually((tmp_path / "done").exists)

    child = in_child((lambda: in_child(wait)) if heir == "orphaned grandchild" else wait)
    assert eventually((tmp_path / "ready").exists)
    data.clear()
    assert not eventually(lambda: not is_held(), seconds=0.2)
    (tmp_path / "done").touch()
    assert eventually(lambda: not is_held())
    assert os.waitpid(child, 0)[1] == 0


def test_a_child_that_has_dropped_the_data_does_not_keep_it_stored(mapped, tmp_path):
    data, is_held = mapped
    child = in_child(lambda: data.clear() or eventually((tmp_path / "done").exists))
    data.clear()
    assert eventually(lambda: not is_held(), seconds=10)
    (tmp_path / "done").touch()
    assert os.waitpid(child, 0)[1] == 0
