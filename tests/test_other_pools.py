"""`portable` under the picklers of real libraries, and the hint that a guard gives of it."""

import concurrent.futures
import multiprocessing
import os
import sys
import threading

import joblib
import numpy as np
import pytest

import closure_probe as cp
from closure_probe.guards.session import SESSION

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def job(tmp_path):
    """A method that no plain pickler can send."""

    class Model:
        def __init__(self, log):
            self.table, self.lock, self.log = np.arange(400_000), threading.Lock(), log

        def look_up(self, n):
            with self.lock:
                return int(self.table[n]), type(self.table).__name__

    with (tmp_path / "log").open("w") as log:
        yield Model(log).look_up


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize("kind", ["multiprocessing", "futures"])
def test_a_pool_runs_it_and_passes_its_errors_on(job, method, kind):
    context = multiprocessing.get_context(method)
    futures = concurrent.futures.ProcessPoolExecutor
    with context.Pool(1) if kind == "multiprocessing" else futures(1, context) as pool:
        with pytest.raises(cp.ClosureTooLargeError, match=r"self\.table"):
            list(pool.map(cp.portable(job, budget="1MB", on_oversize="raise"), range(20)))
        assert [n for n, _ in pool.map(cp.portable(job), range(20))] == [*range(20)]


def test_a_process_gets_its_own_locks_and_shared_values():
    count, results = SPAWN.Value("i", 1), SPAWN.Queue()

    def work():
        with count.get_lock():
            count.value += 1
        results.put("done")

    process = SPAWN.Process(target=cp.portable(work))
    process.start()
    assert (results.get(timeout=90), process.join(), count.value) == ("done", None, 2)


def test_a_loader_shares_its_tensors_and_knows_an_iterable_dataset(job):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.seen = torch.zeros(1)

        def __iter__(self):
            self.seen += 1
            return (job(n)[0] for n in range(3))

    stream = cp.portable(Stream())
    loader = torch.utils.data.DataLoader(stream, num_workers=1, multiprocessing_context=SPAWN)
    assert ([int(row) for row in loader], stream.seen.item()) == ([0, 1, 2], 1)


def test_joblib_still_maps_its_arrays(job):
    assert joblib.Parallel(2)([joblib.delayed(cp.portable(job))(3)]) == [(3, "memmap")]
    joblib.externals.loky.get_reusable_executor().shutdown()


def test_dask(job):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        assert client.gather(client.map(cp.portable(job), [1, 2]))[1] == (2, "ndarray")
        with pytest.raises(Exception, match=r"too large|Could not serialize"):
            client.submit(cp.portable(job, budget="1MB", on_oversize="raise"), 1).result(60)


@pytest.mark.slow
@pytest.mark.integration
def test_spark(job, monkeypatch, caplog):
    pyspark = pytest.importorskip("pyspark")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setattr(SESSION, "knows_portable", False)
    with cp.guard():
        conf = pyspark.SparkConf().set("spark.ui.enabled", "false")
        context = pyspark.SparkContext("local[1]", conf=conf)
    with context:
        assert "started a Spark session" in caplog.text
        assert "only its results" in cp.measure(lambda: context).findings[0].fix
        assert context.parallelize([4]).map(cp.portable(job)).collect() == [(4, "ndarray")]


@pytest.mark.slow
def test_an_argument_of_a_deployment(cluster, job):
    serve = pytest.importorskip("ray.serve")

    @serve.deployment
    class Api:
        def __init__(self, job):
            self.job = job

        def __call__(self, n):
            return self.job(n)

    with cp.guard():
        with pytest.raises(
            cp.UnpicklableCaptureError, match=r"wrap job in closure_probe\.portable"
        ):
            Api.bind(job)
        try:
            serve.start(proxy_location="Disabled")
            handle = serve.run(Api.bind(cp.portable(job)), route_prefix=None)
            assert handle.remote(5).result() == (5, "ndarray")
        finally:
            serve.shutdown()


HANDLES = """
    import multiprocessing, h5py, lmdb, closure_probe as cp

    class Rows:
        def read(self, name):
            if name == "hdf5":
                return int(self.hdf5["x"][0])
            with self.lmdb.begin() as transaction:
                return int(transaction.get(b"x"))

    if __name__ == "__main__":
        with h5py.File("rows.h5", "w") as file:
            file["x"] = [7]
        with lmdb.open("rows") as store, store.begin(write=True) as transaction:
            transaction.put(b"x", b"8")
        rows = Rows()
        rows.hdf5, rows.lmdb = h5py.File("rows.h5"), lmdb.open("rows", readonly=True)
        read = cp.portable(rows.read)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.map(read, ["hdf5", "lmdb"], chunksize=2) == [7, 8]
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cp.register_repair(h5py.File, lambda file: (h5py.File, (file.filename, "r")))
            reopen = lambda path: lmdb.open(path, readonly=True)
            cp.register_repair(lmdb.Environment, lambda store: (reopen, (store.path(),)))
            assert pool.map(read, ["hdf5", "lmdb"], chunksize=2) == [7, 8]
"""


def test_an_open_file_is_opened_again_by_us_or_by_a_repair_of_the_users(script):
    pytest.importorskip("h5py"), pytest.importorskip("lmdb")
    script(HANDLES)


def test_a_part_of_an_open_file_is_found_again_by_its_name(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["train/x"] = [7]
        rows = {"x": file["train/x"]}
        [finding] = cp.measure(rows, pickler="multiprocessing").findings
        assert finding.fix.startswith(f"Keep {finding.path}.name in its place")
        rows["x"] = rows["x"].name
    assert cp.measure(rows, pickler="multiprocessing").findings == ()
    with h5py.File(tmp_path / "rows.h5") as file:
        assert file[rows["x"]][0] == 7


def start_a_process():
    process = multiprocessing.get_context("fork").Process(target=os.getpid)
    process.start()
    process.join()


def start_a_client():
    distributed = pytest.importorskip("distributed")
    distributed.Client(n_workers=0, host="127.0.0.1", dashboard_address=None).close()


@pytest.mark.parametrize(
    ("program", "hints"),
    [
        (start_a_process, 1),
        (start_a_client, 1),
        (lambda: None, 0),
        (lambda: (cp.portable(len), start_a_process()), 0),
    ],
)
def test_a_guard_that_saw_nothing_names_portable_once(program, hints, caplog, monkeypatch):
    monkeypatch.setattr(SESSION, "knows_portable", False)
    with cp.guard(), cp.guard():
        program()
    assert caplog.text.count("closure_probe.portable()") == hints
