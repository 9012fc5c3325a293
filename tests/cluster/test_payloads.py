"""Clusters that need a process of their own: two nodes, a small store, a second start."""

import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import IS_MAPPED

WITH_HELPERS = {"PYTHONPATH": str(Path(__file__).parents[1])}


@pytest.mark.long
@pytest.mark.ray_from("2.43")
def test_a_payload_crosses_to_a_node_once_and_the_run_survives_losing_it(script):
    script("""
        import os, time, numpy as np, ray, closure_probe as cp
        from ray import tune
        from ray._private import internal_api
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "object_store_memory": 2**29, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        ray.init(cluster.address)  # with a second node there, the driver could join that one
        first = cluster.add_node(num_cpus=2, object_store_memory=2**29)
        data, gate = np.ones(110 * 2**17), os.path.abspath("replaced")

        def train(config):
            data[config["n"]] = 0
            while True:
                done, node = os.path.exists(gate), ray.get_runtime_context().get_node_id()
                tune.report({"score": data.sum(), "node": node, "done": done})
                time.sleep(0.2)

        class LoseTheNode(tune.Callback):
            started, stored = set(), None

            def on_trial_result(self, trial, **info):
                self.started.add(trial)
                if len(self.started) == 2 and self.stored is None:
                    state = internal_api.get_state_from_address(cluster.address)
                    stats = internal_api.get_memory_info_reply(state).store_stats
                    self.stored = round(stats.object_store_bytes_used / data.nbytes)
                    cluster.remove_node(first)
                    open(gate, "w").close()
                    cluster.add_node(num_cpus=2, object_store_memory=2**29)

        try:
            with cp.guard():
                config, watch = {"n": tune.grid_search([0, 1])}, LoseTheNode()
                trials = tune.run(train, config=config, max_failures=3, callbacks=[watch]).trials
        finally:
            ray.shutdown()
            cluster.shutdown()
        assert watch.stored == 2, watch.stored
        assert [trial.last_result["score"] for trial in trials] == [len(data) - 1] * 2
        assert first.node_id not in [trial.last_result["node"] for trial in trials]
    """)


@pytest.mark.ray_from("2.43")  # for py_executable
@pytest.mark.slow
def test_workers_do_not_need_closure_probe(script, running_ray, tmp_path):
    venv.create(tmp_path / "bare")
    paths = sysconfig.get_paths(vars={"base": tmp_path / "bare", "platbase": tmp_path / "bare"})
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "closure_probe" not in entry.name:
            Path(paths["purelib"], entry.name).symlink_to(entry)
    source = """
        import importlib.util, sys, ray, torch, closure_probe as cp
        from ray import tune

        ray.init(runtime_env={"py_executable": sys.argv[1]})
        exec(sys.argv[2])
        data = torch.ones(2**23)

        @cp.probe
        def train(config):
            installed = importlib.util.find_spec("closure_probe") is not None
            return {"score": (installed, int(data.sum()), is_mapped(data))}

        assert tune.run(train).trials[0].last_result["score"] == (False, 2**23, True)
    """
    script(source, Path(paths["scripts"], "python"), IS_MAPPED)


@pytest.mark.long
def test_a_store_that_spills_gives_the_right_data(script):
    script("""
        import numpy as np, ray, closure_probe as cp
        from ray import tune
        from ray._private import internal_api

        context = ray.init(num_cpus=1, object_store_memory=200 * 2**20, include_dashboard=False)
        data = np.arange(80 * 2**17)

        def train(config):
            pressure = [ray.put(np.full(40 * 2**17, -1)) for _ in range(10)]
            return {"score": int(data.sum()), "held": len(pressure)}

        class SpillThePayload(tune.Callback):
            def setup(self, **info):
                self.pressure = [ray.put(np.full(40 * 2**17, -1)) for _ in range(10)]

            def __reduce__(self):
                return SpillThePayload, ()

        with cp.guard():
            trials = tune.run(train, num_samples=2, callbacks=[SpillThePayload()]).trials
        assert [trial.last_result["score"] for trial in trials] == [int(data.sum())] * 2
        state = internal_api.get_state_from_address(context.address_info["gcs_address"])
        assert internal_api.get_memory_info_reply(state).store_stats.restored_objects_total
    """)


RESTORABLE = """
    import contextlib, os, signal, sys, tempfile, time, numpy as np, ray, closure_probe as cp
    from ray import tune

    how, phase = sys.argv[1:]
    data, storage = np.ones(110 * 2**17), os.path.abspath("results")

    def train(config):
        if tune.get_checkpoint():
            return {"score": data.sum()}
        with tempfile.TemporaryDirectory() as folder:
            tune.report({"score": 0}, checkpoint=tune.Checkpoint.from_directory(folder))
        while True:
            time.sleep(0.2)
            tune.report({"score": 0})

    class Interrupt(tune.Callback):
        def on_trial_result(self, result, **info):
            if sys.argv[2] == "start" and result["training_iteration"] == 2:
                os.kill(os.getpid(), signal.SIGINT)

    ray.init(include_dashboard=False)
    trainable = cp.probe(train) if how == "probe" else train
    with cp.guard() if how == "guard" else contextlib.nullcontext():
        if phase == "start":
            run_config = tune.RunConfig("job", storage, callbacks=[Interrupt()])
            assert tune.Tuner(trainable, run_config=run_config).fit()[0].metrics["score"] == 0
        else:
            try:
                tune.Tuner.restore(f"{storage}/job", cp.probe(lambda config: 0))
            except ValueError as error:
                assert "expected 'train'" in str(error)
            else:
                raise AssertionError
            [result] = tune.Tuner.restore(f"{storage}/job", trainable).fit()
            assert result.metrics["score"] == len(data)
"""


@pytest.mark.long
@pytest.mark.parametrize("how", ["guard", "probe"])
@pytest.mark.ray_from("2.43")
def test_an_interrupted_experiment_is_restored_on_a_new_cluster(script, ray_address, how):
    script(RESTORABLE, how, "start", env={"RAY_ADDRESS": ray_address})
    script(RESTORABLE, how, "restore")


@pytest.mark.long
def test_a_payload_above_four_gibibytes(script):
    script("""
        import ray, torch, closure_probe as cp
        from ray import tune

        ray.init(num_cpus=1, object_store_memory=5 * 2**30, include_dashboard=False)
        data, after = torch.ones(2**32 + 2**20, dtype=torch.uint8), torch.arange(10**5)
        data[-1] = 7
        train = cp.probe(lambda config: {"score": (int(data.max()), int(after.sum()))})
        assert tune.run(train).trials[0].last_result["score"] == (7, int(after.sum()))
    """)


@pytest.mark.long
@pytest.mark.ray_from("2.60")  # an older agent does not come up on the port that this gives it
def test_the_command_is_a_ray_jobs_entry_point(script, tmp_path):
    pytest.importorskip("aiohttp")
    (tmp_path / "train.py").write_text(
        "import numpy as np\n"
        "from ray import tune\n"
        "data = np.ones(110 * 2**17)\n"
        "print('score', tune.run(lambda config: {'n': data.sum()}).trials[0].last_result['n'])\n"
    )
    script("""
        import atexit, os, sys, time, ray
        from ray.cluster_utils import Cluster
        from ray.job_submission import JobSubmissionClient

        # Another test's Ray may have the default ports.
        ports = {"dashboard_port": 0, "dashboard_agent_listen_port": 0}
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, **ports})
        atexit.register(lambda: (ray.shutdown(), cluster.shutdown()))  # or later tests join it
        context = ray.init(cluster.address)
        client = JobSubmissionClient(f"http://{context.dashboard_url}")
        command = os.path.join(os.path.dirname(sys.executable), "closure-probe")
        job = client.submit_job(entrypoint=f"{command} run {os.path.abspath('train.py')}")
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.5)
        logs = client.get_job_logs(job)
        assert "closure_probe moved" in logs and f"score {110 * 2**17}" in logs, logs
    """)


@pytest.mark.long
def test_a_payload_larger_than_the_store_goes_to_disk_as_rays_own_objects_do(script):
    script("""
        import ray, torch, closure_probe as cp
        from ray import tune

        ray.init(num_cpus=1, object_store_memory=80 * 2**20, include_dashboard=False)
        data = torch.ones(110 * 2**18)
        with cp.guard():
            [trial] = tune.run(lambda config: {"score": int(data.add_(1).min())}).trials
            assert trial.last_result["score"] == 2
            assert ray.get(ray.remote(lambda: int(data.max())).remote()) == 1
    """)


@pytest.mark.long
def test_where_the_disk_is_full_too_ray_gets_what_it_accepts_and_the_rest_is_refused(script):
    script("""
        import numpy as np, pytest, ray, closure_probe as cp

        full = {"local_fs_capacity_threshold": 1e-9}
        ray.init(object_store_memory=80 * 10**6, include_dashboard=False, _system_config=full)
        accepted, refused = np.ones(85 * 10**6, "u1"), np.ones(110 * 10**6, "u1")
        with cp.guard():
            with pytest.raises(cp.ClosureTooLargeError, match="object_store_memory"):
                ray.remote(lambda: refused).remote()
            with pytest.warns(cp.ClosureSizeWarning, match="left the task to Ray.*has room"):
                assert ray.get(ray.remote(lambda: int(accepted[0])).remote()) == 1
    """)


@pytest.mark.long
def test_a_lost_result_is_rebuilt_after_its_function_is_gone(script):
    source = """
        import gc, numpy as np, ray, closure_probe as cp
        from helpers import eventually, stored_mib
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        ray.init(cluster.address)  # first, or an older Ray may attach us to the other node
        first = cluster.add_node(num_cpus=1)
        try:
            data = np.ones(2**21)
            with cp.guard():
                result = ray.remote(lambda: data + 1).remote()
            ray.wait([result], fetch_local=False)
            gc.collect()
            assert eventually(lambda: stored_mib() < 17)  # only the result is left
            cluster.remove_node(first)
            cluster.add_node(num_cpus=1)
            assert ray.get(result, timeout=120)[0] == 2
        finally:
            ray.shutdown()
            cluster.shutdown()
    """
    script(source, env=WITH_HELPERS)


@pytest.mark.long
@pytest.mark.ray_from("2.60")
def test_with_rays_zero_copy_flag_all_promises_hold(script):
    source = """
        import gc, resource, ray, torch, closure_probe as cp
        from helpers import eventually, stored_mib
        from ray import tune

        ray.init(num_cpus=1, include_dashboard=False)
        ray.put(0)
        rnn, base = torch.nn.LSTM(64, 64), torch.ones(2**15, 2**10)
        flat = torch.nn.utils.parameters_to_vector(rnn.parameters()).detach()
        torch.nn.utils.vector_to_parameters(flat, rnn.parameters())
        held = [base, base.T, base[:4], torch.ones(()), torch.ones(0), rnn]
        held += [torch.ones(3, requires_grad=True), torch.ones(9, dtype=torch.bfloat16)[::2]]

        cp.measure(rnn)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        report = cp.measure(held)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 30_000
        assert report.total_bytes == len(ray.cloudpickle.dumps(held))
        assert not any("whole" in finding.message for finding in report.findings), report.findings

        def outcome(held):
            seen = [(t.sum().item(), t.stride(), t.requires_grad) for t in held if t is not held[5]]
            held[0][0] = 0
            return seen, held[2].sum().item()

        expected = outcome(ray.cloudpickle.loads(ray.cloudpickle.dumps(held)))

        def train(config):
            import psutil
            result = outcome(held)
            maps = psutil.Process().memory_maps(grouped=False)
            spans = [(*(int(n, 16) for n in m.addr.split("-")), m.anonymous) for m in maps]
            own = sum(size for start, end, size in spans if start <= held[0].data_ptr() < end)
            return {"score": (result, own < 2**20)}

        with cp.guard():
            trials = tune.run(train, num_samples=2).trials
        assert [trial.last_result["score"] for trial in trials] == [(expected, True)] * 2
        assert base.min() == 1
        assert eventually(lambda: stored_mib() < 1)
    """
    script(source, env={**WITH_HELPERS, "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"})
