"""What is open for reading is opened again. The oracle is the original, read in the same way."""

import bz2
import ctypes
import ctypes.util
import gzip
import io
import lzma
import mmap
import os
import pickle
import random
import re
import tarfile
import zipfile

import numpy as np
import pytest
from helpers import seeds

import closure_probe as cp


def sent(obj):
    return pickle.loads(pickle.dumps(cp.portable(lambda: obj)))()


def again(obj):
    return pickle.loads(pickle.dumps(obj))


def mapped(path, mode):
    with open(path, mode) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def use(file, verb, number):
    if verb == "read":
        return file.read(number)
    if verb == "rewind":
        file.seek(0)
    return file.readline()


@pytest.mark.parametrize("seed", seeds(quick=30, slow=80))
def test_a_stream_goes_on_as_the_original_does(tmp_path, seed):
    choose = random.Random(seed)
    opener = choose.choice([open, gzip.open, bz2.open, lzma.open])
    with opener(path := tmp_path / "corpus", "wb") as file:
        file.write("".join(choose.choices(["a", "é", "\n", "\r\n", "\r"], k=20_000)).encode())
    if opener is open:
        file = choose.choice([open, io.FileIO, mapped])(path, "rb")
    elif choose.random() < 0.5:
        file = opener(path, "rb")
    else:
        file = opener(path, "rt", encoding="utf-8", newline=choose.choice([None, "", "\n", "\r"]))

    def steps():
        verbs = choose.choices(["read", "line", "rewind"], [3, 3, 1], k=choose.randrange(6))
        return [(verb, choose.randrange(1, 3000)) for verb in verbs]

    with file:
        for step in steps():
            use(file, *step)
        copy = sent(file)
        for _ in range(2):
            for step in [*steps(), ("line", 0)]:
                assert use(copy, *step) == use(file, *step)
            copy = again(copy)
        assert isinstance(copy, type(file))


def test_archives(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2])
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        tar.add(tmp_path / "a.npz", "a")
    with (
        np.load(tmp_path / "a.npz") as npz,
        zipfile.ZipFile(tmp_path / "a.npz") as zipped,
        tarfile.open(tmp_path / "a.tgz") as tar,
    ):
        copies = again(sent((npz, zipped, tar)))
        assert (list(copies[0]), copies[0]["x"].tolist()) == (["x"], [1, 2])
        assert copies[1].read("x.npy") == zipped.read("x.npy")
        assert copies[2].extractfile("a").read() == (tmp_path / "a.npz").read_bytes()


def test_hdf5(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/x"] = [7, 8]
        with pytest.raises(RuntimeError, match="open for writing"):
            sent(file)["train"]
    with h5py.File(tmp_path / "a.h5") as file:
        whole, group, rows = again(sent((file, file["train"], file["train/x"])))
        assert (whole["train/x"][0], "x" in group, len(rows)) == (7, True, 2)
        assert np.asarray(rows).tolist() == [7, 8]
        assert isinstance(rows, h5py.Dataset)


def test_lmdb(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as store, store.begin(write=True) as transaction:
        transaction.put(b"x", b"8")
    with lmdb.open(str(tmp_path), readonly=True, lock=False) as store:
        assert again(sent(store)).begin().get(b"x") == b"8"


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="only Linux says which files are open")
def test_parquet(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    for n in (1, 2):
        parquet.write_table(pyarrow.table({"x": [n]}), tmp_path / f"{n}.parquet")
    files = [parquet.ParquetFile(tmp_path / f"{n}.parquet") for n in (1, 2)]
    assert [file.read().to_pydict() for file in sent(files)] == [{"x": [1]}, {"x": [2]}]


@pytest.mark.parametrize("size", [10, 5_000_000])
@pytest.mark.parametrize("change", ["deleted", "rewritten"])
def test_another_file_is_never_read_in_its_place(tmp_path, size, change):
    (path := tmp_path / "corpus").write_bytes(bytes(size))
    os.utime(path, (0, 0))
    with open(path, "rb") as file:
        copy = sent(file)
    if change == "deleted":
        path.unlink()
    else:
        path.write_bytes(bytes(size - 1) + b"x")
    with pytest.raises(RuntimeError, match=re.escape(str(path))):
        copy.read()


@pytest.mark.parametrize(
    ("mode", "reason"), [("r+b", "pickled"), ("wb", "pickled"), ("rb", "deleted")]
)
def test_a_writer_or_a_deleted_file_is_left_behind(tmp_path, mode, reason):
    (path := tmp_path / "corpus").write_bytes(b"abc")
    with open(path, mode) as file:
        path.unlink()
        with pytest.raises(RuntimeError, match=f"left it behind.*{reason}"):
            sent(file).read()


def test_a_forked_child_has_its_own_position(script):
    script("""
        import os, pickle, closure_probe as cp
        file = open(__file__, "rb", buffering=0)
        file = pickle.loads(pickle.dumps(cp.portable(lambda: file)))()
        text = open(__file__, "rb").read()
        assert file.read(5) == text[:5]
        if not os.fork():
            os._exit(file.read(20) != text[5:25])
        assert (os.wait()[1], file.read(20)) == (0, text[5:25])
    """)


def test_a_c_library_keeps_its_prototypes(caplog):
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    library.frexp.argtypes = [ctypes.c_double, ctypes.POINTER(ctypes.c_int)]
    library.modf.argtypes = [ctypes.c_double, np.ctypeslib.ndpointer(float, 1, flags="C")]
    library.frexp.restype = library.modf.restype = ctypes.c_double
    frexp, copy = again(sent((library.frexp, library)))
    assert (frexp(8, exponent := ctypes.c_int()), exponent.value) == (0.5, 4)
    assert (copy.modf(2.5, whole := np.zeros(1)), whole[0]) == (0.5, 2)
    assert "its C state starts afresh" in caplog.text


def test_a_callback_among_the_prototypes():
    compare = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.POINTER(ctypes.c_int)] * 2)
    sort = ctypes.CDLL(ctypes.util.find_library("c")).qsort
    sort.argtypes = [ctypes.c_int * 3, ctypes.c_size_t, ctypes.c_size_t, compare]
    sent(sort)(numbers := (ctypes.c_int * 3)(2, 3, 1), 3, 4, compare(lambda a, b: a[0] - b[0]))
    assert list(numbers) == [1, 2, 3]


def test_a_structure_of_the_script_goes_with_its_library(script):
    script("""
        import ctypes, ctypes.util, joblib, closure_probe as cp

        class Ratio(ctypes.Structure):
            _fields_ = [("quot", ctypes.c_int), ("rem", ctypes.c_int)]

            def pair(self):
                return self.quot, self.rem, type(self) is Ratio

        library = ctypes.CDLL(ctypes.util.find_library("c"))
        library.div.restype = Ratio
        job = cp.portable(lambda: library.div(7, 2).pair())
        assert joblib.Parallel(2)([joblib.delayed(job)()]) == [(3, 1, True)]
    """)
