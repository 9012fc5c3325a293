"""Whole trials of about 30 s, with `trace_memory=True` and without."""

import os
import sys
import tempfile
import time

from harness import ROOT, in_new_process, table, verdict

SECONDS = float(os.getenv("TRIAL_SECONDS", "30"))


def loops():
    """Each builds what a trial needs, and returns one epoch. Workers get them by value."""
    import torch
    import torch.nn.functional as F
    from torch import nn

    def epochs(model, batches, held_out):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)

        def epoch():
            for images, labels in batches():
                optimizer.zero_grad()
                F.cross_entropy(model(images), labels).backward()
                optimizer.step()
            with torch.no_grad():
                return model(held_out).mean().item()

        return epoch

    def convnet(transform=None):
        """The model and the batch size of Ray's `pbt_convnet_example`, on random pictures."""
        layers = nn.Conv2d(1, 3, 3), nn.MaxPool2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(192, 10)
        pictures = torch.randint(256, (512, 1, 28, 28), dtype=torch.uint8)

        class Digits(torch.utils.data.Dataset):
            def __len__(self):
                return len(pictures)

            def __getitem__(self, index):
                return transform(pictures[index]), index % 10

        if transform:
            loader = torch.utils.data.DataLoader(Digits(), 64, shuffle=True)
        else:
            loader = [(part.float(), torch.arange(64) % 10) for part in pictures.split(64)]
        model, held_out = nn.Sequential(*layers), pictures[:256].float()
        return epochs(model, lambda: loader, held_out)

    def on_gpu():
        model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(128, 128), nn.ReLU())))
        batch = torch.rand(64, 128).cuda(), torch.arange(64).cuda()
        return epochs(model.cuda(), lambda: [batch] * 50, torch.rand(1024, 128).cuda())

    def per_sample(picture):
        return picture.float().div(255).sub(0.1307).div(0.3081)

    return {
        "An MLP on the simulated GPU": on_gpu,
        "Ray's PBT convnet on the CPU": convnet,
        "The same, with four operators on each sample": lambda: convnet(transform=per_sample),
    }


def figures(name):
    if "GPU" in name:
        sys.path.insert(0, str(ROOT / "tests"))
        import simulated_cuda

        simulated_cuda.activate()
    import ray
    from ray import tune

    import closure_probe as cp

    make, gpus = loops()[name], int("GPU" in name)
    ray.init(num_cpus=1, num_gpus=gpus, include_dashboard=False, log_to_driver=False)

    def train(config):
        epoch, count = make(), 0
        epoch()  # it imports the rest of torch
        start = time.perf_counter()
        while count < config["epochs"] and time.perf_counter() < start + config["seconds"]:
            epoch()
            count += 1
        return {"epochs": count, "seconds": time.perf_counter() - start}

    def run(**config):
        with tempfile.TemporaryDirectory() as folder:
            options = {"storage_path": folder, "resources_per_trial": {"cpu": 1, "gpu": gpus}}
            return tune.run(train, config=config, verbose=0, **options).trials[0].last_result

    plain = run(epochs=10**9, seconds=SECONDS)
    with cp.guard(trace_memory=True) as guard:
        traced = run(epochs=plain["epochs"], seconds=10**9)
    with cp.trace_memory() as whole:
        epoch = make()
        epoch(), epoch()
    return (
        plain["time_total_s"],
        traced["time_total_s"],
        guard.trials[0].peak_bytes,
        whole.peak_bytes,
    )


def run():
    rows = []
    limits = {"An MLP on the simulated GPU": 1.15, "Ray's PBT convnet on the CPU": 1.5}
    limits["The same, with four operators on each sample"] = 4
    for name, limit in limits.items():
        plain, traced, peak, whole = in_new_process(figures, name)
        target = verdict(f"At most {limit}, and exact", traced / plain <= limit and peak == whole)
        rows.append(
            [name, f"{plain:.0f} s", f"{traced / plain:.2f}", f"{peak - whole:+,} B", target]
        )
    header = ["Trial", "Untraced", "Traced, as a ratio", "Peak, less a whole trace's", "Target"]
    return {"trials": table(header, rows)}
