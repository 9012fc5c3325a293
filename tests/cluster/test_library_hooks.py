"""Ray Train, Data, Serve and Client."""

import logging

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


@pytest.mark.parametrize("submit", [fit, map_batches])
def test_what_ray_stores_itself_is_not_moved_twice(cluster, submit, caplog):
    with cp.guard("1MB") as guard, caplog.at_level(logging.WARNING, "closure_probe"):
        submit(numbers(2))
    [line] = [record.getMessage() for record in caplog.records if record.name == "closure_probe"]
    assert f"keeps a {SUBJECTS[submit]} in the object store itself" in line
    assert guard.reports[0].subject == SUBJECTS[submit]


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


def test_under_ray_client_the_check_comes_before_the_upload(script):
    pytest.importorskip("grpc")
    script("""
        import socket, numpy as np, pytest, ray, closure_probe as cp
        from ray import tune
        from ray.cluster_utils import Cluster

        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        head = {"num_cpus": 2, "ray_client_server_port": port, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            try:
                ray.init(f"ray://127.0.0.1:{port}")
            except ConnectionAbortedError:  # Ray's proxy sometimes fails to fork its server
                ray.shutdown()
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

            task = ray.remote(lambda: small.sum() + ray.get(ref))
            with cp.guard("1MB") as guard, pytest.warns(cp.ClosureSizeWarning, match="Ray Client"):
                assert ray.get([task.remote(), task.remote()]) == [2**18 + 5] * 2
            assert len(guard.reports) == 1
        finally:
            ray.shutdown()
            cluster.shutdown()
    """)
