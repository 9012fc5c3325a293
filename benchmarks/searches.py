"""`plan_search` against the traced peaks of 20 sampled configs, and against running those."""

import logging
import random
import tempfile
import time

import ray
import torch
from harness import in_new_process, table, verdict
from ray import tune
from torch import nn

import closure_probe as cp

CONFIGS = 20


def searches():
    """They are local, so that workers need not import this file."""

    def mlp(config):
        width = config["width"]
        hidden = (m for _ in range(config["depth"]) for m in (nn.Linear(width, width), nn.ReLU()))
        model = nn.Sequential(nn.Linear(128, width), *hidden, nn.Linear(width, 10))
        optimizer = getattr(torch.optim, config["optimizer"])(model.parameters(), config["rate"])
        for _ in range(2):
            model(torch.rand(config["batch"], 128)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def resnet(config):
        import lightning

        class Block(nn.Sequential):
            def forward(self, x):
                return (x + super().forward(x)).relu()

        class Model(lightning.LightningModule):
            def __init__(self, width):
                super().__init__()

                def unit(inputs, stride=1):
                    return nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width)

                blocks = (Block(*unit(width), nn.ReLU(), *unit(width)) for _ in range(4))
                pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
                self.net = nn.Sequential(*unit(3, 2), *blocks, *pooled)

            def training_step(self, batch):
                return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), config["rate"])

        rows = torch.rand(256, 3, 32, 32), torch.zeros(256, dtype=torch.long)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), config["batch"])
        trainer = lightning.Trainer(max_steps=2, barebones=True)
        trainer.fit(Model(config["width"]), loader)

    def bert(config):
        import transformers

        width = config["model"]["width"]
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
        settings = transformers.BertConfig(vocab_size=2000, num_hidden_layers=2, **sizes)
        model = transformers.BertForMaskedLM(settings)
        optimizer = torch.optim.AdamW(model.parameters(), config["rate"])
        for _ in range(2):
            ids = torch.randint(2000, (config["batch"], config["length"]))
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    rate = {"rate": tune.loguniform(1e-5, 1e-2)}
    return {
        "MLP": (
            mlp,
            {"width": tune.randint(128, 1025), "depth": tune.randint(1, 7), **rate}
            | {"batch": tune.lograndint(32, 4096), "optimizer": tune.choice(["SGD", "Adam"])},
        ),
        "ResNet under Lightning": (
            resnet,
            {"width": tune.choice([32, 64, 96]), "batch": tune.choice([16, 32, 64, 128]), **rate},
        ),
        "BERT from Hugging Face": (
            bert,
            {"model": {"width": tune.choice([64, 128, 256])}, **rate}
            | {"batch": tune.choice([8, 16, 32]), "length": tune.choice([32, 64, 128])},
        ),
    }


def sampled(space):
    return {k: sampled(v) if type(v) is dict else v.sample() for k, v in space.items()}


def figures(name):
    import numpy as np

    logging.disable(logging.WARNING)
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
    np.random.seed(0), random.seed(0)
    trainable, space = searches()[name]
    configs = [sampled(space) for _ in range(CONFIGS)]
    start = time.perf_counter()
    plan = cp.plan_search(trainable, space)
    planned = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        options = {"verbose": 0, "storage_path": folder}
        tune.run(lambda c: trainable(c["it"]), config={"it": tune.grid_search(configs)}, **options)
    ran, errors = time.perf_counter(), []
    for config in configs:
        with cp.trace_memory() as truth:
            trainable(config)
        errors.append(abs(plan.total_bytes(config) / truth.peak_bytes - 1))
    return max(errors), planned - start, ran - planned, plan.doubt


def run():
    rows = []
    for name in searches():
        error, planning, running, doubt = in_new_process(figures, name)
        print(name, doubt)
        targets = verdict("5%", error <= 0.05), verdict("half", planning < running / 2)
        times = f"{planning:.0f} s", f"{running:.0f} s", f"{planning / running:.2f}"
        rows.append([name, f"{error:.1%}", "No" if doubt else "Yes", *times, "; ".join(targets)])
    header = ["Search", "Largest error", "Reliable", "Planning", "20 trials", "Ratio", "Target"]
    return {"searches": table(header, rows)}
