"""Each finding's fix is applied as it is printed, and the program is then run on each route."""

import pytest
import ray
from advice.mistakes import MAKERS
from helpers import scores

import closure_probe as cp


def tune_run(work):
    return scores(lambda config: {"score": work()})[0]


def task(work):
    return ray.get(ray.remote(lambda: work()).remote())


def holder(work):
    class Holder:
        def __init__(self):
            self.result = work()

        def __call__(self, *batch):
            return {"result": [self.result]}

        def get(self):
            return self.result

    return Holder


def actor(work):
    handle = ray.remote(holder(work)).remote()
    return ray.get(handle.get.remote())


def train(work):
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    results = Queue(actor_options={"num_cpus": 0})
    TorchTrainer(lambda: results.put(work()), scaling_config=ScalingConfig(num_workers=1)).fit()
    return results.get()


def data(work):
    import ray.data

    return ray.data.range(1).map_batches(holder(work), concurrency=1).take()[0]["result"]


def deployment(work):
    serve = pytest.importorskip("ray.serve")
    application = serve.deployment(holder(work)).bind()
    try:
        serve.start(proxy_location="Disabled")
        return serve.run(application, route_prefix=None).get.remote().result()
    finally:
        serve.shutdown()


def environment(work):
    gym = pytest.importorskip("gymnasium")
    from ray.rllib.algorithms.ppo import PPOConfig

    class Game(gym.Env):
        action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (2,))

        def __init__(self, config=None):
            self.result = work()

    algorithm = PPOConfig().environment(Game).env_runners(num_env_runners=1).build_algo()
    try:
        return algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.env.unwrapped.envs[0].unwrapped.result, local_env_runner=False
        )[0]
    finally:
        algorithm.stop()


PLACES = {
    tune_run: "inside the trainable",
    task: "inside the task",
    actor: "in the actor's constructor",
    train: "inside the training loop",
    data: "in the map function's constructor",
    deployment: "in the deployment's constructor",
    environment: "in the environment's constructor",
}
QUICK = (tune_run, task, actor)


def report_on(work, submit):
    with cp.guard(0, "raise"), pytest.raises(cp.ClosureProbeError) as caught:
        submit(work)
    return caught.value.report


@pytest.mark.parametrize(
    "submit",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in PLACES],
)
def test_each_fix_keeps_the_result_and_saves_what_it_says(cluster, submit):
    mistakes = [make() for make in MAKERS]
    for code, words, original, mended in mistakes:
        before, after = report_on(original, submit), report_on(mended, submit)
        assert [finding.code for finding in before.findings] == [code]
        [finding] = before.findings
        assert words.format(there=PLACES[submit]) in finding.fix
        assert after.findings == ()
        assert before.total_bytes - after.total_bytes == pytest.approx(
            finding.saves_bytes, abs=3000
        )
    programs = [mistake.mended for mistake in mistakes]
    with cp.guard(on_oversize="raise"):
        results = submit(lambda: [str(program()) for program in programs])
    assert list(results) == [str(mistake.original()) for mistake in mistakes]
