"""A search of mixed sizes under `plan.resources`, on the simulated GPU."""

import sys
import tempfile
import time

from harness import ROOT, in_new_process, table, verdict


def packed():
    """Each trial is capped at its share of the card, less the reserve."""
    sys.path.insert(0, str(ROOT / "tests"))
    import simulated_cuda

    simulated_cuda.activate()
    import ray
    from ray import tune

    import closure_probe as cp

    ray.init(num_cpus=8, num_gpus=1, include_dashboard=False, log_to_driver=False)
    card, reserve = 4 * 2**30, 2**29

    def train(config):
        import simulation
        import torch

        if share := config.get("share"):
            simulation.native().set_capacity(int(share * card) - reserve)
        start, layers = time.time(), (torch.nn.Linear(256, 256) for _ in range(6))
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.ones(config["batch"], 256, device="cuda")).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        time.sleep(25 if share else 0)
        return {"start": start, "end": time.time()}

    batches = [1024] * 3 + [4096] * 2 + [16_384, 200_000]
    plan = cp.plan_search(
        train, {"batch": tune.choice(batches)}, resources_per_trial={"cpu": 1, "gpu": 1}
    )
    ask = plan.resources(card)
    space = {
        "batch": tune.grid_search(batches),
        "share": tune.sample_from(lambda config: ask(config)["gpu"]),
    }
    with tempfile.TemporaryDirectory() as folder:
        options = {"verbose": 0, "storage_path": folder, "raise_on_failed_trial": False}
        trials = tune.run(tune.with_resources(train, ask), config=space, **options).trials
    spans = [(t.last_result["start"], t.last_result["end"]) for t in trials if t.status != "ERROR"]
    at_once = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
    return len(trials) - len(spans), at_once, plan.trials_per_gpu(card)


def run():
    failed, at_once, with_one_share = in_new_process(packed)
    target = verdict("None, and twice as many", not failed and at_once >= 2 * with_one_share)
    header = ["Trials that ran out", "At once", "At once with one share for all", "Target"]
    return {"packing": table(header, [[failed, at_once, with_one_share, target]])}
