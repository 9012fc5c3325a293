"""Ray Train, Data, Serve and Client."""

import functools
import logging
import threading

import pytest
from helpers import numbers

import closure_probe as cp


def fit(data):
    import ray.train
    from ray.train.torch import TorchTrainer

    def loop():
        assert len(data) == 2**18

    TorchTrainer(loop, scaling_config=ray.train.ScalingConfig(num_workers=1)).fit()


def map_batches(data):
    import ray.data

    class Lookup:
        def __call__(self, batch):
            return {"id": data[batch["id"]] + 1}

    assert ray.data.range(3).map_batches(Lookup, concurrency=1).sum("id") == 6


def deploy(data):
    serve = pytest.importorskip("ray.serve")

    @serve.deployment
    class Lookup:
        def __init__(self, data):
            self.data = data

        def __call__(self, index):
            return int(self.data[index])

    try:
        serve.start(proxy_location="Disabled")
        assert serve.run(Lookup.bind(data), route_prefix=None).remote(7).result() == 7
    finally:
        serve.shutdown()


SUBJECTS = {fit: "training loop", map_batches: "map function", deploy: "deployment"}


@pytest.mark.parametrize("submit", SUBJECTS)
def test_raise(cluster, submit):
    message = f"The {SUBJECTS[submit]} is too large"
    with cp.guard("1MB", "raise"), pytest.raises(cp.ClosureTooLargeError, match=message) as caught:
        submit(numbers(2))
    assert caught.value.report.culprits[0].path.endswith("data")


@pytest.mark.slow
@pytest.mark.parametrize("submit", SUBJECTS)
def test_warn(cluster, submit):
    with cp.guard("1MB", "warn"), pytest.warns(cp.ClosureSizeWarning, match=SUBJECTS[submit]):
        submit(numbers(2))


@pytest.mark.parametrize("submit", [fit, pytest.param(map_batches, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_what_ray_stores_itself_is_not_moved_twice(cluster, submit, caplog):
    with cp.guard("1MB") as guard, caplog.at_level(logging.WARNING, "closure_probe"):
        submit(numbers(2))
    [line] = [record.getMessage() for record in caplog.records if record.name == "closure_probe"]
    assert f"keeps a {SUBJECTS[submit]} in the object store itself" in line
    assert guard.reports[0].subject == SUBJECTS[submit]


@pytest.mark.slow
def test_a_deployment_is_reported_and_not_moved(cluster):
    with cp.guard("1MB"), pytest.warns(cp.ClosureSizeWarning, match="outlives this process"):
        deploy(numbers(2))


@pytest.mark.parametrize("method", ["map", "flat_map", "filter"])
def test_the_other_ways_to_map(cluster, method):
    import ray.data

    data = numbers(2)
    with cp.guard("1MB", "raise"), pytest.raises(cp.ClosureTooLargeError):
        getattr(ray.data.range(3), method)(fn=lambda row: data)


def test_the_older_train_api(script):
    source = """
        import pytest, closure_probe as cp
        data = bytes(2 * 10**6)
        with cp.guard("1MB", "raise"), pytest.raises(cp.ClosureTooLargeError, match="loop is too"):
            from ray.train.data_parallel_trainer import DataParallelTrainer
            DataParallelTrainer(lambda: data).fit()
    """
    script(source, env={"RAY_TRAIN_V2_ENABLED": "0"})


@pytest.mark.long
def test_under_ray_client_the_check_comes_before_the_upload(script):
    pytest.importorskip("grpc")
    script("""
        import socket, subprocess, sys, threading, numpy as np, pytest, ray, closure_probe as cp
        from ray import tune
        from ray.cluster_utils import Cluster

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        head = {"num_cpus": 2, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        # Ray's proxy forks a server for each client, which often fails on a busy machine.
        options = f"--mode=legacy --host=127.0.0.1 --port={port} --address={cluster.address}"
        command = [sys.executable, "-m", "ray.util.client.server", *options.split()]
        server = subprocess.Popen(command)
        try:
            ray.init(f"ray://127.0.0.1:{port}")
            large, small, ref = np.ones(110 * 2**17), np.ones(2**18), ray.put(5)

            class Table:
                rows = large

            for submit in (
                ray.remote(lambda: large).remote,
                ray.remote(Table).remote,
                lambda: tune.run(lambda config: large),
                lambda: tune.Tuner(lambda config: large),
                lambda: tune.run_experiments({"a": {"run": lambda config: large}}),
            ):
                with cp.guard(), pytest.raises(cp.ClosureTooLargeError, match="Ray Client"):
                    submit()

            lock = threading.Lock()
            work = lambda *config: {"score": lock.locked() + ray.get(ref)}
            with cp.guard(repair=True):
                with pytest.raises(cp.UnpicklableCaptureError, match="Or wrap") as caught:
                    ray.remote(work).remote()
                assert "repair=True" not in str(caught.value)
                assert ray.get(ray.remote(cp.portable(work)).remote()) == {"score": 5}
                assert ray.get(ray.remote(lambda f: f()).remote(cp.portable(work))) == {"score": 5}
                trial = cp.portable(lambda config: {"score": lock.locked()})
                assert tune.run(trial).trials[0].last_result["score"] is False

            task = ray.remote(lambda: small.sum() + ray.get(ref))
            with cp.guard("1MB") as guard, pytest.warns(cp.ClosureSizeWarning, match="Ray Client"):
                assert ray.get([task.remote(), task.remote()]) == [2**18 + 5] * 2
            assert len(guard.reports) == 1
        finally:
            ray.shutdown()
            server.kill()
            cluster.shutdown()
    """)


def beside_code(data):
    """Each way to hand over `data` beside the code, by the path that it then has."""
    import ray.data
    from ray.train.torch import TorchTrainer

    rows, function, cls = ray.data.range(3), lambda *args, **kwargs: 0, type("Model", (), {})
    return {
        "fn_args[1]": lambda: rows.map(function, fn_args=(1, data)),
        "fn_kwargs['table']": lambda: rows.map_batches(function, fn_kwargs={"table": data}),
        "fn_constructor_args[0]": lambda: rows.flat_map(cls, fn_constructor_args=[data]),
        "fn_constructor_kwargs['x']": lambda: rows.map(cls, fn_constructor_kwargs={"x": data}),
        "fn_args[0]": lambda: rows.groupby("id").map_groups(function, fn_args=[data]),
        "data": lambda: rows.add_column("x", lambda batch: data),
        "train_loop_config['table']": lambda: TorchTrainer(
            lambda config: 0, train_loop_config={"rate": 0.1, "table": data}
        ).fit(),
    }


def test_data_beside_the_code_is_named_as_it_was_written(cluster):
    for path, submit in beside_code(numbers(2)).items():
        with cp.guard("1MB", "raise"), pytest.raises(cp.ClosureTooLargeError) as caught:
            submit()
        assert caught.value.report.culprits[0].path == path


@pytest.mark.ray_from("2.43")  # for an async function
def test_datas_functions_are_repaired_with_their_arguments(cluster):
    import ray.data

    lock = threading.Lock()

    def twice(row, same, *, gain):
        assert same is lock
        yield from [{"id": row["id"] * gain}] * 2

    class Adder:
        def __init__(self, stream, *, amount):
            self.amount = amount

        async def __call__(self, batch, guard):
            with guard:
                yield {"id": batch["id"] + self.amount}

    with cp.guard(repair=True):
        rows = ray.data.range(3, override_num_blocks=1)
        rows = rows.flat_map(functools.partial(twice, gain=10), fn_args=[lock])
        rows = rows.add_column("free", lambda batch: batch["id"] * 0 + int(not lock.locked()))
        assert rows.sum("free") == 6
        rows = rows.map_batches(
            Adder,
            fn_kwargs={"guard": lock},
            fn_constructor_args=[(n for n in ())],
            fn_constructor_kwargs={"amount": 1},
            concurrency=1,
        )
        assert sorted(row["id"] for row in rows.take_all()) == [1, 1, 11, 11, 21, 21]


@pytest.mark.slow
def test_a_training_loop_is_repaired_with_its_config(cluster, tmp_path):
    import ray.train
    from ray.train.torch import TorchTrainer

    lock = threading.Lock()

    def loop(config):
        assert config["lock"] is lock
        (tmp_path / "seen").write_text(f"{config['rate']} {config['rows']!r}")

    config = {"lock": lock, "rate": 0.5, "rows": (n for n in ())}
    scaling = ray.train.ScalingConfig(num_workers=1)
    with cp.guard(repair=True):
        TorchTrainer(loop, train_loop_config=config, scaling_config=scaling).fit()
    seen = (tmp_path / "seen").read_text()
    assert seen == "0.5 <left behind: train_loop_config['rows'] (generator)>"


def results_with_a_socket():
    import socket

    import pandas as pd

    class Connect:
        def __call__(self, batch):
            yield pd.DataFrame({"link": [{"inner": socket.socket()}]})

    return {
        "map": lambda rows: rows.map(lambda row: {"link": socket.socket()}),
        "flat_map": lambda rows: rows.flat_map(lambda row: [{"link": socket.socket()}]),
        "class": lambda rows: rows.map_batches(Connect, concurrency=1),
    }


@pytest.mark.parametrize(
    "way", ["map", *(pytest.param(each, marks=pytest.mark.slow) for each in ("flat_map", "class"))]
)
def test_a_result_that_cannot_be_pickled_is_named(cluster, way):
    import ray.data

    with cp.guard(), pytest.raises(Exception, match=r"saw a socket in result\['link'\]"):
        results_with_a_socket()[way](ray.data.range(1)).take_all()
